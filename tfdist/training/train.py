"""The one way in to training, whether this process is a whole cluster, one of its tasks, or all there is."""

import contextlib
import dataclasses
import functools
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from tfdist.cluster import devices, schedulers, spec, tensorflow_setup
from tfdist.cluster.cluster_executor import ClusterExecutor, prepare_coordinator, sizing_spawned_tasks
from tfdist.cluster.config import usable_cores
from tfdist.cluster.executor import Executor
from tfdist.cluster.host import catching_exit
from tfdist.cluster.membership import Silences
from tfdist.cluster.network import Task
from tfdist.cluster.server import serve
from tfdist.cluster.spec import Cluster
from tfdist.cluster.supervisor import CoordinatorExit, Supervisor
from tfdist.cluster.thread_executor import ThreadExecutor
from tfdist.console import log
from tfdist.errors import DisconnectedError, TfdistError
from tfdist.nn import seeding
from tfdist.process import children, hangs, signals, watchdog
from tfdist.process.private_network import PrivateNetwork, UnavailableError
from tfdist.settings import Sources
from tfdist.settings.fields import shell_flags
from tfdist.training import loop, run_directory, startup
from tfdist.training.config import TrainingConfig
from tfdist.training.hooks import Hook, tf1
from tfdist.training.hooks.evaluators import EvaluatorProcess
from tfdist.training.hooks.memory import kept_for
from tfdist.training.saving import CheckpointSaverHook
from tfdist.training.session import Session
from tfdist.training.stop import StopState
from tfdist.training.system import System
from tfdist.training.time_shares import TimeShares

# A coordinator's process keeps these until it exits. Destroying its executor would wait for the workers. And without
# its signal handlers, a late signal could kill it before it has reported how it ended.
_kept: list[object] = []


def train(system: type[System[Any]], config: TrainingConfig | Sources[Any], *, hooks: Sequence[Hook] = ()) -> None:
    """Trains `system` in the way that the cluster flags, `TF_CONFIG` or Slurm ask for.

    On a resume, the stored settings replace those of `config` that have their defaults.

    The caller's process is left as it was found. But as a ps, or a worker other than the chief, this does not return:
    the process exits when the run ends.

    Raises:
        TfdistError: The run cannot start or go on. Its newest checkpoint is whole.
        SystemExit: A scheduler's signal has stopped the run, which is saved. The status tells it that work is left.
    """
    tf1.require_usable(hooks)
    sources, is_plain = Sources.of(config), isinstance(config, TrainingConfig)
    config = sources.resolve()
    cluster = spec.assigned(config, sources)
    if cluster and cluster.me and not cluster.leads:
        tensorflow_setup.quiet_tensorflow()
        children.run_and_exit(functools.partial(serve, system, sources, cluster, cluster.me))
    home = tensorflow_setup.command_folder.get() or Path.cwd()
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        with contextlib.chdir(home):
            expected = startup.preview(system, sources, cluster.machines if cluster else 1)
        cluster = cluster or spec.local(expected, sources)  # Its number of workers may follow from stored settings.
        if is_plain and (kept := {name: old for name, (old, _) in expected.differences(config.as_dict()).items()}):
            log.info(f"Keeping the run's {shell_flags(kept)}, since a default in the config does not override it.")
        system.check(expected)
        with contextlib.chdir(home):  # `check` may have loaded an environment that changed the working folder.
            directory = stack.enter_context(run_directory.claim(system.name, config, sources.command_line()))
            identity = directory.path.stat()
        workers = len(cluster.workers) if cluster else config.num_threads or expected.default_workers()
        private = _private_network(stack) if cluster and cluster.is_private else None
        if cluster and cluster.is_private and not private:
            cluster, sources = None, sources.giving(num_workers=0, num_threads=workers)
        memory = stack.enter_context(kept_for(hooks)) if cluster else ()
        times = TimeShares(is_marked=system.worker_class.__module__.startswith("tfdist."))
        launch = loop.Launch(system, sources, cluster, directory, home, identity, hooks, workers, memory, times)
        status = _on_cluster(launch, cluster, private, expected.eval_every > 0) if cluster else _in_one_process(launch)
        if status:
            raise SystemExit(status)


def _private_network(stack: contextlib.ExitStack) -> PrivateNetwork | None:
    """A local cluster's network. Says why if there can be none."""
    try:
        private = stack.enter_context(PrivateNetwork())
        if tensorflow_setup.can_fork():
            private.require_entry()
    except UnavailableError as error:
        log.warning(
            f"Training in one process, since a cluster cannot have a private network here ({error}). "
            "--open_ports starts one all the same, through which any user of this machine can run code as you."
        )
        return None
    return private


def _on_cluster(launch: loop.Launch, cluster: Cluster, private: PrivateNetwork | None, evaluates: bool) -> int:
    if cluster.me is None:
        log.info(f"Starting a local cluster of {len(cluster.ps)} ps and {len(cluster.workers)} worker(s).")
    serve_task = functools.partial(serve, launch.system, launch.sources, cluster)
    coordinate = functools.partial(_coordinate, launch, cluster, evaluates)
    with sizing_spawned_tasks() if cluster.me is None else contextlib.nullcontext():
        return Supervisor(cluster, launch.config, serve_task, coordinate, private).run()


def _coordinate(
    launch: loop.Launch, cluster: Cluster, evaluates: bool, chief: Task, tasks: Sequence[Task], silences: Silences
) -> CoordinatorExit:
    """The body of a coordinator's process."""

    def connect(*_: object) -> ClusterExecutor:
        executor = ClusterExecutor(chief, tasks, cluster, silences, warn=not launch.has_trained)
        executor.when_disconnected(functools.partial(stop.interrupt, restart=True))
        _kept.append(executor)
        return executor

    if evaluates:
        launch = dataclasses.replace(launch, evaluator=EvaluatorProcess(launch.system))
    prepare_coordinator()  # Before a system, a hook or a Keras torso can run an op.
    stop = StopState()
    stop.listen(signals.STOP)
    _kept.append(stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signals.LEAVE])
    who, timeout = "The coordinator", launch.config.step_timeout
    try:
        # The coordinator can hang too, since it builds an environment to learn the spaces. Its children are not
        # reaped, because a process that a hook has started may be meant to outlive it.
        with (
            hangs.interrupting(timeout, otherwise=hangs.exiting(who)) as interrupt,
            hangs.watching(who, timeout, interrupt, reaps=False),
        ):
            return loop.run(launch, connect, stop)
    except watchdog.HungError as error:
        log.warning(f"{who} {error.call}.")
        return CoordinatorExit.HUNG
    except DisconnectedError as error:
        log.warning(f"A call to the cluster failed: {error}")
        return CoordinatorExit.DISCONNECTED


def _in_one_process(launch: loop.Launch) -> int:
    """Trains with threads for workers, and returns the exit status. No supervisor stands by to replace a hung one."""

    def connect(config: TrainingConfig, size: int) -> ThreadExecutor:
        if is_command:
            devices.claim(config.device, size, rank=0)
        return executor

    def on_hang(thread: int, call: watchdog.Call) -> None:
        if watchdog.wakes_its_owner(call):
            watchdog.abandon(call)
        elif not executor.has(thread):
            interrupt(thread, call)
        elif call.thread == thread:
            executor.replace(call)
        else:  # A worker's helper thread has hung. It cannot be left behind, since Python would wait for it at exit.
            rescue.save_and_exit(thread, call)

    if is_command := tensorflow_setup.command_folder.get():
        # All workers share the process's one pool of threads, so it gets all the cores and not one worker's share.
        tensorflow_setup.claim_devices(
            usable_cores(), gpu=None if launch.config.device == "cpu" else 0, callers=launch.workers
        )
    with contextlib.ExitStack() as stack:
        stop = stack.enter_context(contextlib.closing(StopState()))
        stop.listen(signals.STOP)
        stack.enter_context(tensorflow_setup.one_blas_thread())
        stack.enter_context(seeding.preserved())
        stack.enter_context(catching_exit())
        died = f"tfdist: the process has died. Running again resumes from the newest checkpoint in {launch.named.path}."
        timeout, rescue = launch.config.step_timeout, _RescueHook()
        interrupt = stack.enter_context(hangs.interrupting(timeout, otherwise=rescue.save_and_exit))
        executor = ThreadExecutor(launch.system, launch.workers)
        stack.enter_context(hangs.watching("The run", timeout, on_hang, last_words=died))
        stack.callback(executor.close)
        launch = dataclasses.replace(launch, hooks=[*launch.hooks, rescue])
        is_finished = _run_through_hangs(launch, connect, stop) is CoordinatorExit.FINISHED
    return 0 if is_finished else schedulers.exit_status(stop.first_signal)


def _run_through_hangs(launch: loop.Launch, connect: loop.Connect, stop: StopState) -> CoordinatorExit:
    """Runs the loop, and begins again if it hangs before it has workers, as in finding an environment's spaces."""
    tries = 0

    def connect_once(config: TrainingConfig, size: int) -> Executor:
        nonlocal tries
        tries = launch.config.max_env_restarts
        return connect(config, size)

    while True:
        try:
            return loop.run(launch, connect_once, stop)
        except watchdog.HungError as error:
            if (tries := tries + 1) > launch.config.max_env_restarts:
                raise
            watchdog.be_patient()
            log.warning(f"Starting again, since {error}.")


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
                CheckpointSaverHook(max_to_keep=None).save(self._session, keep=True)
            advice = "It is saved, and running again resumes. A cluster would have replaced the worker and gone on."
            raise TfdistError(f"the run {call}, which one process cannot interrupt. {advice if self._session else ''}")

        children.run_and_exit(save)
