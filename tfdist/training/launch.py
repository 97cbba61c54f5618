"""The one way in to training, whether this process is a whole cluster, one of its tasks, or all there is."""

import contextlib
import functools
import multiprocessing
import re
import uuid
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfdist.cluster import processes, spec
from tfdist.cluster.executors import ClusterExecutor, ThreadExecutor
from tfdist.cluster.server import serve
from tfdist.cluster.spec import Cluster, Task
from tfdist.cluster.supervisor import Outcome, Supervisor
from tfdist.cluster.tensorflow_setup import one_blas_thread, quiet_tensorflow
from tfdist.console import say
from tfdist.training import loop, restoring, run_directory
from tfdist.training.config import TrainingConfig
from tfdist.training.hooks import Hook
from tfdist.training.system import System

# How the lines begin with which TensorFlow surrounds an error's cause.
_TRACE_LINES = ("Graph execution error", "Detected at node", "<stack traces", "File ", "{{function_node", "[[")


def train(system: type[System[Any]], config: TrainingConfig, *, hooks: Sequence[Hook] = ()) -> None:
    """Trains `system` in the way that the cluster flags or `TF_CONFIG` ask for.

    As a ps, or a worker other than the chief, this does not return: the process exits when the run ends.

    Raises:
        TfdistError: The run cannot start or go on. Its newest checkpoint is whole.
    """
    quiet_tensorflow()
    cluster = spec.resolve(config)
    if cluster and cluster.me and not cluster.leads:
        processes.run_and_exit(functools.partial(serve, system, config, cluster, cluster.me))
    expected = restoring.preview(system, config)
    cluster = spec.resolve(expected)  # The number of workers may follow from stored settings.
    workers = len(cluster.workers) if cluster else config.num_threads or expected.default_workers()
    with run_directory.claim(system.name, config) as directory:
        first_seconds = multiprocessing.RawValue("d", -1.0)
        launch = loop.Launch(system, config, directory, hooks, workers, uuid.uuid4().hex, first_seconds)
        if cluster:
            _on_cluster(launch, cluster)
        else:
            _on_threads(launch)


def _on_threads(launch: loop.Launch) -> Outcome:
    with contextlib.ExitStack() as stack:
        stack.enter_context(one_blas_thread())
        executor = ThreadExecutor(launch.system, launch.workers)
        reaper = stack.enter_context(processes.start_reaper())
        stack.callback(reaper.kill)
        stack.callback(executor.close)
        return loop.run(launch, lambda: executor)


def _on_cluster(launch: loop.Launch, cluster: Cluster) -> Outcome:
    if cluster.me is None:
        say(f"Starting a local cluster of {len(cluster.ps)} ps and {len(cluster.workers)} worker(s).")
    serve_task = functools.partial(serve, launch.system, launch.config, cluster)
    return Supervisor(cluster, launch.config, serve_task, functools.partial(_coordinate, launch)).run()


def _coordinate(launch: loop.Launch, chief: Task, tasks: Sequence[Task]) -> int:
    """The body of a coordinator's process."""
    executors = []  # Kept to the end: destroying a coordinator waits for its workers.

    def connect() -> ClusterExecutor:
        executors.append(ClusterExecutor(chief, tasks, warn=not launch.has_trained))
        return executors[0]

    def coordinate() -> Outcome:
        try:
            return loop.run(launch, connect)
        except tf.errors.OpError as error:
            cause = [line.strip() for line in error.message.splitlines() if re.search(r"\w", line)]
            cause = [line for line in cause if not line.startswith(_TRACE_LINES)]
            say(f"A call to the cluster failed: {type(error).__name__}: {(cause or [''])[0][:200]}")
            return Outcome.DISCONNECTED

    processes.run_and_exit(coordinate)
