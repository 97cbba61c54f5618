"""Runs units on a cluster, through `ClusterCoordinator`."""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.cluster import collectives, firewall, rpc, tensorflow_setup
from tfdist.cluster.executor import Executor, Names, Route, Rows, Unit
from tfdist.cluster.groups import Group
from tfdist.cluster.membership import Silences
from tfdist.cluster.network import Task
from tfdist.cluster.spec import Cluster, addresses
from tfdist.cluster.tensorflow_setup import THREADS_VARIABLE
from tfdist.errors import DisconnectedError, UserError
from tfdist.nn.layout import Arrays
from tfdist.process import watchdog

_MESSAGE = tf.TensorSpec([None], tf.uint8)
# Each op that waits in a task's Python holds a thread there. A task sizes that pool from the chief's configuration.
_WAITING_CALLS = 2 * collectives.STARTED_AHEAD + 8
_PING_SECONDS = 3.0


class ClusterExecutor(Executor):
    """`ParameterServerStrategy` and `ClusterCoordinator` over the given tasks. A process can connect only once."""

    def __init__(self, chief: Task, tasks: Sequence[Task], cluster: Cluster, silences: Silences, *, warn: bool) -> None:
        super().__init__()
        self.tasks = tasks
        self._leader = cluster.leader
        self._silences = silences
        self._workers = {task.index: device for task, device in _devices(tasks).items() if task.job == "worker"}
        self.indices = list(self._workers)
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            _prepare_to_connect(chief, tasks), task_type="chief", task_id=0, rpc_layer="grpc"
        )
        with rpc.reaching_tasks():
            connect = functools.partial(tf.distribute.ParameterServerStrategy, resolver)
            self._strategy = firewall.start_server(chief, cluster, connect, warn=warn)
            # Later, a worker that takes no calls would hold up the others' first answers, and they would seem silent.
            rpc.to_chief(tf.constant(0, tf.uint8))
        sys.unraisablehook = functools.partial(_unless_op_error, sys.unraisablehook)
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(self._strategy)
        # `RemoteValue.get` blocks and has no timeout, so each result is awaited on a thread.
        self._pool = ThreadPoolExecutor(max(64, 4 * len(tasks)), "result")
        # One thread for each worker, so that all meet the units of `submit_each` in the same order.
        self._callers = {device: ThreadPoolExecutor(1, "unit") for device in self._workers.values()}

    def create(self, groups: Sequence[Group], values: Arrays) -> None:
        for group in groups:
            rpc.require_fit(4 * sum(map(np.size, group.weights.values())), f"the weights of {group.name}")
        super().create(groups, values)

    def greet(self, greeting: dict[str, Any]) -> list[Future[Any]]:
        asking, firsts = ThreadPoolExecutor(self.workers, "activity"), []
        for index, device in self._workers.items():
            ask = functools.partial(asking.submit, self._ask, index, device)
            firsts.append(ask())
            self._watch(index, itertools.chain(firsts[-1:], iter(ask, None)).__next__)
        # Hear from every worker before it is built. Its constructor may hold its Python's lock for long, and only a
        # worker that has answered once may be silent for that long (see `Silences`).
        for first in firsts:
            first.result()
        signed = {**greeting, "leader": dataclasses.astuple(self._leader), "token": self._token}
        return [self._pool.submit(_tell, device, "greet", signed) for device in _devices(self.tasks).values()]

    def when_disconnected(self, react: Callable[[], object]) -> None:
        """Calls `react` on another thread once a task is lost, or no longer knows this coordinator.

        A task forgets one that it has not heard from for ten minutes, as after Ctrl-Z or a laptop's sleep. New calls to
        it then fail, but a unit that was in progress may never return.
        """
        ps = [device for task, device in _devices(self.tasks).items() if task.job == "ps"]

        def watch() -> None:
            with contextlib.suppress(DisconnectedError):
                while not self._disconnected.wait(_PING_SECONDS):  # `_watch` asks the workers.
                    for device in ps:
                        _tell(device, "ping", None)
            react()

        threading.Thread(target=watch, daemon=True).start()

    def _ask(self, index: int, device: str) -> Any:
        activity, history = _tell(device, "activity", watchdog.history())
        watchdog.learn(history)
        self._silences.report_answer(index)
        return activity

    def _on_silence(self, index: int, seconds: float) -> None:
        self._silences.report_silence(index, seconds)

    def _compile(self, reads: Names, trains: Names, route: Route, rows: Rows) -> Any:
        def work(rows: Rows, message: tf.Tensor, replies: int) -> list[tf.Tensor]:
            pulled = self._pull(reads, trains, rows)
            outputs = rpc.call(message, tf.nest.flatten(pulled), self._pushed(trains), replies)
            self._push(trains, outputs[replies:], pulled, rows)
            return outputs[:replies]

        def unit(rows: Rows, message: tf.Tensor) -> tf.Tensor:
            if not route:
                return work(rows, message, replies=1)[0]
            # TensorFlow carries a tensor straight to the task that needs it, so the chief never sees what is sent.
            sender, recipient = (self._workers[index] for index in route)
            with tf.device(sender):
                reply, sent = work(rows, message, replies=2)
            with tf.device(recipient):
                receipt = rpc.call(tf.constant(rpc.encode(["inbox", None])), [sent])
            with tf.control_dependencies(receipt):  # Once the chief has the reply, it may count on the delivery.
                return tf.identity(reply)

        return tf.function(unit, autograph=False).get_concrete_function(rows, _MESSAGE)

    def _start(self, unit: Unit, message: np.ndarray) -> Future[Any]:
        rpc.require_fit(message.nbytes, "the arguments of a unit")
        function, rows = unit
        with rpc.reaching_tasks():
            value = self._coordinator.schedule(function, args=(rows, tf.constant(message)))
        return self._pool.submit(await_scheduled, value)

    def _start_on(self, worker: int, unit: Unit, message: np.ndarray, route: Route = None) -> Future[Any]:
        """`schedule` cannot choose a worker, but a function runs on the device under which it is called.

        A function with a route names its workers itself, and is called on the chief, which alone knows them all.
        """
        (function, rows), device = unit, self._workers[worker]

        def call() -> Any:
            with tf.device(None if route else device):
                return _await(lambda: function(rows, tf.constant(message)))

        rpc.require_fit(message.nbytes, "the arguments of a unit")
        return self._callers[device].submit(call)

    def _start_rounds(self) -> None:
        if tensorflow_setup.inter_op_threads() < _WAITING_CALLS:
            raise UserError(
                "the program runs a TensorFlow op as it is imported, which leaves the workers too few threads to wait "
                f"for each other. Move that op into a function, or give every task {THREADS_VARIABLE}={_WAITING_CALLS}."
            )
        collectives.start_on_cluster(list(self._callers), self._token, on_failure=self._end_rounds)

    def _end_rounds(self) -> None:
        if self._has_rounds:
            self._has_rounds = False
            for device in self._callers:
                self._pool.submit(_tell, device, "end_rounds", self._token)


def dismiss(chief: Task, tasks: Sequence[Task], cluster: Cluster, why: str | int) -> int:
    """Connects to tasks that were started by hand and tells them to leave: with an exit status, or with a complaint."""
    spec = _prepare_to_connect(chief, tasks)
    connect = functools.partial(
        tf.config.experimental_connect_to_cluster, spec, "chief", make_master_device_default=False
    )
    firewall.start_server(chief, cluster, connect, warn=False)
    with ThreadPoolExecutor(len(tasks)) as pool:
        for device in _devices(tasks).values():
            pool.submit(_tell, device, "leave", {"leader": dataclasses.astuple(cluster.leader), "why": why})
    return 0


def prepare_coordinator() -> None:
    """Hides the GPUs and sizes the cluster's thread pools. It must come before this process's first op."""
    tensorflow_setup.claim_devices(cores=2, gpu=None, callers=_WAITING_CALLS)


@contextlib.contextmanager
def sizing_spawned_tasks() -> Iterator[None]:
    """Sizes the pools of spawned tasks by a variable, since the program that they import again may run an op first."""
    with contextlib.ExitStack() as stack:
        if tensorflow_setup.has_started() and THREADS_VARIABLE not in os.environ:
            os.environ[THREADS_VARIABLE] = str(_WAITING_CALLS)
            stack.callback(os.environ.pop, THREADS_VARIABLE)
        yield


def _prepare_to_connect(chief: Task, tasks: Sequence[Task]) -> tf.train.ClusterSpec:
    prepare_coordinator()
    # The first op starts the threads that will run a hook's ops, which must not descend from the private network's.
    # Without it, connecting would also put off the start of the server until the firewall has stopped looking for it.
    tf.constant(0)
    return tf.train.ClusterSpec(addresses([chief, *tasks]))


def _unless_op_error(report: Callable[[Any], object], unraisable: Any) -> None:
    """`ClusterCoordinator` drops a lost worker's queue of ops, whose destructor would print the loss as a traceback."""
    if not isinstance(unraisable.exc_value, tf.errors.OpError):
        report(unraisable)


def _devices(tasks: Sequence[Task]) -> dict[Task, str]:
    """Each task's CPU. Those that are present are numbered without gaps, whatever their own indices."""
    jobs = addresses(tasks)
    return {task: f"/job:{task.job}/task:{jobs[task.job].index(task.address)}/device:CPU:0" for task in tasks}


def _tell(device: str, kind: str, content: Any) -> Any:
    message = tf.constant(rpc.encode([kind, content]))
    with tf.device(device):
        return _await(lambda: rpc.call(message)[0])


def _await(reply: Callable[[], tf.Tensor]) -> Any:
    with rpc.reaching_tasks():
        return rpc.result_of(rpc.fetch(reply()))


def await_scheduled(value: tf.distribute.coordinator.RemoteValue) -> Any:
    """The result of a scheduled unit. If that fails while it is being fetched, `get` gives None and does not raise."""

    def reply() -> tf.Tensor:
        if (tensor := value.get()) is None:
            value.get()  # Now it raises the cause, unless TensorFlow has scheduled the unit again.
            raise tf.errors.UnavailableError(None, None, "a unit's result was lost")
        return tensor

    return _await(reply)
