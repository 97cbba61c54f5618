"""The one way in to training, whether this process is a whole cluster, one of its tasks, or all there is."""

import contextlib
import dataclasses
import functools
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfdist.cluster import spec, tensorflow_setup
from tfdist.cluster.cluster_executor import ClusterExecutor, prepare_coordinator, sizing_spawned_tasks
from tfdist.cluster.membership import Silences
from tfdist.cluster.server import serve
from tfdist.cluster.spec import Cluster
from tfdist.cluster.supervisor import CoordinatorExit, Supervisor
from tfdist.cluster.tasks import Task
from tfdist.console import log
from tfdist.errors import DisconnectedError
from tfdist.process import children, hangs, signals, watchdog
from tfdist.process.private_network import PrivateNetwork, UnavailableError
from tfdist.settings import Sources
from tfdist.settings.fields import shell_flags
from tfdist.training import loop, one_process, run_directory, startup
from tfdist.training.config import TrainingConfig
from tfdist.training.hooks import Hook, tf1
from tfdist.training.hooks.evaluators import EvaluatorProcess
from tfdist.training.hooks.memory import kept_for
from tfdist.training.stop import StopState
from tfdist.training.system import System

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
    cluster = spec.assigned(config)
    if cluster and cluster.me and not cluster.leads:
        tensorflow_setup.quiet_tensorflow()
        children.run_and_exit(functools.partial(serve, system, sources, cluster, cluster.me))
    home = tensorflow_setup.command_folder.get() or Path.cwd()
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        with contextlib.chdir(home):
            expected = startup.preview(system, sources, cluster.machines if cluster else 1)
        cluster = cluster or spec.local(expected)  # Its number of workers may follow from the stored settings.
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
        memory = stack.enter_context(kept_for(hooks)) if cluster else None
        launch = loop.Launch(system, sources, cluster, directory, home, identity, hooks, workers, memory)
        status = _on_cluster(launch, cluster, private, expected.eval_every > 0) if cluster else one_process.run(launch)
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
