"""The one way in to training, whether this process is a whole cluster, one of its tasks, or all there is."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import signal
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from tfdist import watchdog
from tfdist.cluster import devices, generators, hangs, processes, schedulers, signals, spec, tensorflow_setup
from tfdist.cluster.cluster_executor import ClusterExecutor, prepare_coordinator, sizing_spawned_tasks
from tfdist.cluster.config import usable_cores
from tfdist.cluster.executors import Executor
from tfdist.cluster.host import catching_exit
from tfdist.cluster.network import Task
from tfdist.cluster.private import PrivateNetwork, UnavailableError
from tfdist.cluster.server import serve
from tfdist.cluster.silences import Silences
from tfdist.cluster.spec import Cluster
from tfdist.cluster.supervisor import Outcome, Supervisor
from tfdist.cluster.thread_executor import ThreadExecutor
from tfdist.console import say
from tfdist.errors import DisconnectedError, TfdistError
from tfdist.training import hook_memory, loop, restoring, run_directory, tf1_hooks
from tfdist.training.config import TrainingConfig
from tfdist.training.evaluating import EvaluatorProcess
from tfdist.training.hooks import Hook
from tfdist.training.interruption import Interruption
from tfdist.training.saving import CheckpointSaverHook
from tfdist.training.session import Session
from tfdist.training.system import System

# What a coordinator's process holds until it exits: destroying its executor would wait for the workers, and without its
# handlers a late signal would hide how it ended.
_kept: list[object] = []


def train(system: type[System[Any]], config: TrainingConfig, *, hooks: Sequence[Hook] = ()) -> None:
    """Trains `system` in the way that the cluster flags, `TF_CONFIG` or Slurm ask for.

    The caller's process is left as it was found. But as a ps, or a worker other than the chief, this does not return:
    the process exits when the run ends.

    Raises:
        TfdistError: The run cannot start or go on. Its newest checkpoint is whole.
        SystemExit: A scheduler's signal has stopped the run, which is saved. The status tells it that work is left.
    """
    tf1_hooks.require_usable(hooks)
    cluster = spec.describe(config)
    if cluster and cluster.me and not cluster.leads:
        tensorflow_setup.quiet_tensorflow()
        processes.run_and_exit(functools.partial(serve, system, config, cluster, cluster.me))
    home = tensorflow_setup.command_folder.get() or Path.cwd()
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        with contextlib.chdir(home):  # The command may have loaded an environment that went elsewhere.
            expected = restoring.preview(system, config)
            directory = stack.enter_context(run_directory.claim(system.name, config))
            identity = directory.path.stat()
        cluster = spec.describe(expected)  # The number of workers may follow from stored settings.
        workers = len(cluster.workers) if cluster else config.num_threads or expected.default_workers()
        private = _private_network(stack) if cluster and cluster.is_private else None
        if cluster and cluster.is_private and not private:
            cluster, config = None, config.overridden(num_workers=0, num_threads=workers)
        first_seconds = multiprocessing.RawValue("d", -1.0)
        launch = loop.Launch(system, config, directory, home, identity, hooks, workers, uuid.uuid4().hex, first_seconds)
        if cluster:
            launch = dataclasses.replace(launch, memory=stack.enter_context(hook_memory.kept_for(hooks)))
        status = _on_cluster(launch, cluster, private, bool(expected.eval_every)) if cluster else _on_threads(launch)
        if status:
            raise SystemExit(status)


def _private_network(stack: contextlib.ExitStack) -> PrivateNetwork | None:
    """A local cluster's network. Says why if there can be none."""
    try:
        private = stack.enter_context(PrivateNetwork())
        private.require_entry()
    except UnavailableError as error:
        say(
            f"Training in one process, since a cluster cannot have a private network here ({error}). "
            "--open_ports starts one all the same, through which any user of this machine can run code as you."
        )
        return None
    return private


def _on_threads(launch: loop.Launch) -> int:
    def connect(config: TrainingConfig, size: int) -> ThreadExecutor:
        if is_command:
            devices.claim(config.device, size, rank=0)
        return executor

    def on_hang(thread: int, call: watchdog.Call) -> None:
        if not executor.has(thread):
            interrupt(thread, call)
        elif call.thread == thread:
            executor.replace(call)
        else:  # Python would wait for the worker's helper thread at its exit.
            rescue.save_and_exit(thread, call)

    if is_command := tensorflow_setup.command_folder.get():
        # XLA runs every call on the one pool of the process, so a share of the cores would make threads take turns.
        tensorflow_setup.claim_devices(
            usable_cores(), gpu=None if launch.config.device == "cpu" else 0, callers=launch.workers
        )
    with contextlib.ExitStack() as stack:
        interruption = stack.enter_context(contextlib.closing(Interruption()))
        interruption.listen(signals.STOP)
        stack.enter_context(tensorflow_setup.one_blas_thread())
        stack.enter_context(generators.preserved())
        stack.enter_context(catching_exit())
        died = f"tfdist: the process has died. Running again resumes from the newest checkpoint in {launch.named.path}."
        timeout, rescue = launch.config.step_timeout, _RescueHook()
        interrupt = stack.enter_context(hangs.interrupting(timeout, otherwise=rescue.save_and_exit))
        executor = ThreadExecutor(launch.system, launch.workers)
        stack.enter_context(hangs.watching("The run", timeout, on_hang, last_words=died))
        stack.callback(executor.close)
        launch = dataclasses.replace(launch, hooks=[*launch.hooks, rescue])
        is_finished = _run_through_hangs(launch, connect, interruption) is Outcome.FINISHED
    return 0 if is_finished else schedulers.exit_status(interruption.signalled)


def _run_through_hangs(launch: loop.Launch, connect: loop.Connect, interruption: Interruption) -> Outcome:
    """Begins again if the environment hangs that a system builds to learn its spaces, before anything else exists."""
    tries = 0

    def connect_once(config: TrainingConfig, size: int) -> Executor:
        nonlocal tries
        tries = launch.config.max_env_restarts
        return connect(config, size)

    while True:
        try:
            return loop.run(launch, connect_once, interruption)
        except watchdog.HungError as error:
            if (tries := tries + 1) > launch.config.max_env_restarts:
                raise
            watchdog.be_patient()
            say(f"Starting again, since {error}.")


class _RescueHook(Hook):
    """The last resort of one process, whose hung call can be neither interrupted nor left behind."""

    def __init__(self) -> None:
        self._session: Session | None = None

    def after_create_session(self, session: Session) -> None:
        self._session = session

    def end(self, session: Session) -> None:
        self._session = None

    def save_and_exit(self, _: int, call: watchdog.Call) -> NoReturn:
        def save() -> NoReturn:
            if self._session:
                CheckpointSaverHook(max_to_keep=None)._save(self._session, keep=True)
            advice = "It is saved, and running again resumes. A cluster would have replaced the worker and gone on."
            raise TfdistError(f"the run {call}, which one process cannot interrupt. {advice if self._session else ''}")

        processes.run_and_exit(save)


def _on_cluster(launch: loop.Launch, cluster: Cluster, private: PrivateNetwork | None, evaluates: bool) -> int:
    if cluster.me is None:
        say(f"Starting a local cluster of {len(cluster.ps)} ps and {len(cluster.workers)} worker(s).")
    serve_task = functools.partial(serve, launch.system, launch.config, cluster)
    coordinate = functools.partial(_coordinate, launch, cluster, evaluates)
    with sizing_spawned_tasks() if cluster.me is None else contextlib.nullcontext():
        return Supervisor(cluster, launch.config, serve_task, coordinate, private).run()


def _coordinate(
    launch: loop.Launch, cluster: Cluster, evaluates: bool, chief: Task, tasks: Sequence[Task], silences: Silences
) -> Outcome:
    """The body of a coordinator's process."""

    def connect(*_: object) -> ClusterExecutor:
        executor = ClusterExecutor(chief, tasks, cluster, silences, warn=not launch.has_trained)
        _kept.append(executor)
        return executor

    if evaluates:
        launch = dataclasses.replace(launch, evaluator=EvaluatorProcess(launch.system))
    prepare_coordinator()  # Before a system, a hook or a Keras torso can run an op.
    interruption = Interruption()
    interruption.listen(signals.STOP)
    _kept.append(interruption)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signals.LEAVE])
    who, timeout = "The coordinator", launch.config.step_timeout
    try:
        # It builds an environment too, to learn the spaces. What a hook has started may outlive it.
        with (
            hangs.interrupting(timeout, otherwise=hangs.exiting(who)) as interrupt,
            hangs.watching(who, timeout, interrupt, reaps=False),
        ):
            return loop.run(launch, connect, interruption)
    except watchdog.HungError as error:
        say(f"{who} {error.call}.")
        return Outcome.HUNG
    except DisconnectedError as error:
        say(f"A call to the cluster failed: {error}")
        return Outcome.DISCONNECTED
