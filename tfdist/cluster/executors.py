"""Where units of work run: on a cluster through `ClusterCoordinator`, or on threads of this process."""

import abc
import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.cluster import generators, messages, network, rounds, tensorflow_setup
from tfdist.cluster.groups import Group
from tfdist.cluster.host import WorkerHost
from tfdist.cluster.network import Task
from tfdist.cluster.shared import SharedGroup
from tfdist.cluster.spec import addresses
from tfdist.cluster.tables import ROWS, SharedTable
from tfdist.cluster.tensorflow_setup import THREADS_VARIABLE
from tfdist.cluster.worker import Blueprint
from tfdist.console import say
from tfdist.errors import DisconnectedError, UserError
from tfdist.nn.layout import Arrays

Names = tuple[str, ...]
Rows = dict[str, Any]  # For each sparse group of a unit, the ids that it names, or their sorted distinct rows.
Unit = tuple[Any, Rows]  # What `_compile` made, and the rows to call it with.
Pulled = list[list[tf.Tensor]]  # The vectors of each group that a unit reads, then of each that it trains.
_MESSAGE = tf.TensorSpec([None], tf.uint8)
STALL_SECONDS = 30.0
_CLOSING_SECONDS = 10.0
# A call that waits in a task's Python holds one of TensorFlow's threads there. Their number is the chief's to say.
_WAITING_CALLS = 2 * rounds.STARTED_AHEAD + 8


class Executor(abc.ABC):
    """Holds the shared variables and runs units. A unit is one pull, one call of a worker's method, and one push.

    Attributes:
        workers: How many units can run at once.
        tasks: The ps and worker tasks in use; none on threads.
    """

    workers: int
    tasks: Sequence[Task] = ()
    _strategy: tf.distribute.Strategy

    def __init__(self) -> None:
        self.groups: dict[str, SharedGroup] = {}
        self._units: dict[tuple[Names, Names], Any] = {}
        self._closed = threading.Event()
        self._token = uuid.uuid4().hex  # Tells this coordinator's rounds from those of one that it replaces.
        self._has_rounds = False

    def create(self, groups: Sequence[Group], values: Arrays) -> None:
        """Creates the shared variables, from `values` by checkpoint name."""
        ps_tasks = max(sum(task.job == "ps" for task in self.tasks), 1)
        with messages.reaching_tasks():
            for group in groups:
                kind = SharedTable if group.sparse else SharedGroup
                self.groups[group.name] = kind(group, values, self._strategy, ps_tasks)
        for shared in self.groups.values():
            shared.read_all()  # Registers the function with every task now, so that a save needs only the ps.

    def submit(self, method: str, arguments: dict[str, Any], reads: Names, trains: Names, ids: Rows) -> Future[Any]:
        """Sends a unit to the next free worker."""
        unit, request = self._request(method, arguments, reads, trains, ids)
        return self._start(unit, messages.encode(["unit", request]))

    def submit_each(
        self, method: str, arguments: dict[str, Any], reads: Names, trains: Names, ids: Rows, with_peers: bool
    ) -> list[Future[Any]]:
        """Sends a unit to every worker."""
        unit, request = self._request(method, arguments, reads, trains, ids)
        if not with_peers:
            return self._start_each(unit, [messages.encode(["unit", request])] * self.workers)
        if self.workers > 1 and not self._has_rounds:
            self._has_rounds = True
            self._start_rounds()
        places = [(rank, self.workers, self._token) for rank in range(self.workers)]
        units = self._start_each(unit, [messages.encode(["unit", {**request, "place": place}]) for place in places])
        for started in units:  # The others would wait for ever for a worker that has failed.
            started.add_done_callback(lambda done: done.exception() and self._end_rounds())
        return units

    def _request(
        self, method: str, arguments: dict[str, Any], reads: Names, trains: Names, ids: Rows
    ) -> tuple[Unit, Any]:
        key = (tuple(name for name in reads if name not in trains), trains)
        if key not in self._units:
            self._units[key] = self._compile(*key, dict.fromkeys(ids, ROWS))
        rows = {name: tf.constant(np.unique(named)) for name, named in ids.items()}
        request = {"method": method, "arguments": arguments, "reads": key[0], "trains": trains, "ids": ids}
        return (self._units[key], rows), request

    def _watch(self, index: int, activity: Callable[[], Future[Any]]) -> None:
        """Starts to look at a worker now and then, and names it whenever one call has lasted `STALL_SECONDS` more."""

        def watch() -> None:
            asked, call, looks = None, None, 0
            while not self._closed.wait(STALL_SECONDS / 3):
                if asked is None or asked.done():
                    asked = activity()
                try:
                    now, where = asked.result(timeout=STALL_SECONDS / 30) or (None, "")
                except TimeoutError:
                    now, where = "silent", "and its Python does not answer"
                except DisconnectedError:
                    return
                call, looks = now, looks + 1 if now == call else 0
                if call is not None and looks and looks % 3 == 0:
                    say(f"Still waiting for worker {index}, after {looks * STALL_SECONDS / 3:.0f} s {where}.")

        threading.Thread(target=watch, daemon=True).start()

    def _pull(self, reads: Names, trains: Names, rows: Rows) -> Pulled:
        shared = {name: self.groups[name] for name in reads + trains}
        return [
            group.pull_rows(rows[name]) if isinstance(group, SharedTable) else group.pull(training=name in trains)
            for name, group in shared.items()
        ]

    def _push(self, trains: Names, vectors: Sequence[tf.Tensor], pulled: Pulled, rows: Rows) -> None:
        remaining = iter(vectors)
        for name, before in zip(trains, pulled[len(pulled) - len(trains) :], strict=True):
            shared = self.groups[name]
            changes = list(itertools.islice(remaining, shared.group.pushed))
            if isinstance(shared, SharedTable):
                shared.push_rows(rows[name], changes)
            else:
                shared.push(changes, before)

    def _pushed(self, trains: Names) -> int:
        return sum(self.groups[name].group.pushed for name in trains)

    @abc.abstractmethod
    def greet(self, greeting: dict[str, Any]) -> list[Future[Any]]:
        """Gives every task the run's settings. Each result is None, or what that task disagrees about."""

    @abc.abstractmethod
    def _compile(self, reads: Names, trains: Names, rows: Rows) -> Any: ...

    @abc.abstractmethod
    def _start(self, unit: Unit, message: np.ndarray) -> Future[Any]: ...

    @abc.abstractmethod
    def _start_each(self, unit: Unit, by_rank: Sequence[np.ndarray]) -> list[Future[Any]]: ...

    @abc.abstractmethod
    def _start_rounds(self) -> None: ...

    @abc.abstractmethod
    def _end_rounds(self) -> None: ...


Job = Callable[[WorkerHost], Any]


class ThreadExecutor(Executor):
    """Every worker has a thread of this process to itself, and no port is opened.

    A lone worker has the caller's, as an environment has in a plain script. Its units run as they are submitted.
    """

    def __init__(self, system: Blueprint, threads: int) -> None:
        super().__init__()
        self.workers = threads
        self._strategy = tf.distribute.get_strategy()
        self._hosts = [WorkerHost(system, index) for index in range(threads)]
        self._jobs: collections.deque[tuple[WorkerHost | None, Job, Future[Any]]] = collections.deque()
        self._changed = threading.Condition()
        threaded = self._hosts if threads > 1 else []
        self._threads = [threading.Thread(target=self._serve, args=[host], daemon=True) for host in threaded]
        for thread in self._threads:
            thread.start()

    def create(self, groups: Sequence[Group], values: Arrays) -> None:
        with tf.device("CPU:0"):  # As on a ps.
            super().create(groups, values)

    def greet(self, greeting: dict[str, Any]) -> list[Future[Any]]:
        def prepare(host: WorkerHost) -> Any:
            return messages.result_of(host.prepare(**messages.decode(messages.encode(greeting["worker"]))))

        generators.seed(greeting["worker"]["entropy"])
        if tensorflow_setup.command_folder.get():
            generators.seed_tensorflow(greeting["worker"]["entropy"])
        for index, host in enumerate(self._hosts):
            self._watch(index, functools.partial(_at_once, host.activity))
        return [self._give(prepare, host) for host in self._hosts]

    def close(self) -> None:
        """Closes the workers once their running units end. One that hangs is left behind."""
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        self._end_rounds()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        if not self._threads:
            self._hosts[0].close()

    def _give(self, job: Job, host: WorkerHost | None = None) -> Future[Any]:
        """Queues a job for that worker, or for the next free one."""
        if not self._threads:
            return _at_once(functools.partial(job, self._hosts[0]))
        future: Future[Any] = Future()
        with self._changed:
            self._jobs.append((host, job, future))
            self._changed.notify_all()
        return future

    def _serve(self, host: WorkerHost) -> None:
        def next_entry() -> Any:
            return next((entry for entry in self._jobs if entry[0] in (None, host)), None)

        with contextlib.closing(host):
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._closed.is_set() or next_entry())
                    if self._closed.is_set():
                        return
                    _, job, future = entry = next_entry()
                    self._jobs.remove(entry)
                messages.fulfil(future, functools.partial(job, host))

    def _compile(self, reads: Names, trains: Names, rows: Rows) -> Callable[[Rows, np.ndarray, WorkerHost], Any]:
        pull = tf.function(functools.partial(self._pull, reads, trains), autograph=False).get_concrete_function(rows)
        push = tf.function(functools.partial(self._push, trains), autograph=False).get_concrete_function(
            [tf.TensorSpec([None])] * self._pushed(trains),
            tf.nest.map_structure(tf.TensorSpec.from_tensor, pull.structured_outputs),
            rows,
        )

        def unit(rows: Rows, message: np.ndarray, host: WorkerHost) -> Any:
            pulled = pull(rows)
            reply, *changes = host.run(messages.decode(message)[1], list(map(np.asarray, tf.nest.flatten(pulled))))
            if changes:
                push([tf.constant(vector) for vector in changes], pulled, rows)
            return messages.result_of(reply)

        return unit

    def _start(self, unit: Unit, message: np.ndarray) -> Future[Any]:
        return self._give(functools.partial(unit[0], unit[1], message))

    def _start_each(self, unit: Unit, by_rank: Sequence[np.ndarray]) -> list[Future[Any]]:
        pairs = zip(by_rank, self._hosts, strict=True)
        return [self._give(functools.partial(unit[0], unit[1], message), host) for message, host in pairs]

    def _start_rounds(self) -> None:
        rounds.start_on_threads([host.open_mailbox(self._token) for host in self._hosts])

    def _end_rounds(self) -> None:
        for host in self._hosts:
            host.mailbox(self._token).close()


def _at_once(call: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    messages.fulfil(future, call)
    return future


class ClusterExecutor(Executor):
    """`ParameterServerStrategy` and `ClusterCoordinator` over the given tasks. A process can connect only once."""

    def __init__(self, chief: Task, tasks: Sequence[Task], leader: Task, *, warn: bool) -> None:
        super().__init__()
        self.tasks = tasks
        self._leader = leader
        self._workers = {task: device for task, device in _devices(tasks).items() if task.job == "worker"}
        self.workers = len(self._workers)
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            _prepare_to_connect(chief, tasks), task_type="chief", task_id=0, rpc_layer="grpc"
        )
        with network.guarding(chief, warn=warn), messages.reaching_tasks():
            self._strategy = tf.distribute.ParameterServerStrategy(resolver)
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(self._strategy)
        # `RemoteValue.get` blocks and has no timeout, so each result is awaited on a thread.
        self._pool = ThreadPoolExecutor(max(64, 4 * len(tasks)), "result")
        # One thread for each worker, so that all meet the units of `submit_each` in the same order.
        self._callers = {device: ThreadPoolExecutor(1, "unit") for device in self._workers.values()}

    def create(self, groups: Sequence[Group], values: Arrays) -> None:
        for group in groups:
            messages.require_fit(4 * sum(map(np.size, group.weights.values())), f"the weights of {group.name}")
        super().create(groups, values)

    def greet(self, greeting: dict[str, Any]) -> list[Future[Any]]:
        asking = ThreadPoolExecutor(self.workers, "activity")
        for task, device in self._workers.items():
            self._watch(task.index, functools.partial(asking.submit, _tell, device, "activity", None))
        signed = {**greeting, "leader": dataclasses.astuple(self._leader), "token": self._token}
        return [self._pool.submit(_tell, device, "greet", signed) for device in _devices(self.tasks).values()]

    def _compile(self, reads: Names, trains: Names, rows: Rows) -> Any:
        def unit(rows: Rows, message: tf.Tensor) -> tf.Tensor:
            pulled = self._pull(reads, trains, rows)
            reply, *changes = messages.call(message, tf.nest.flatten(pulled), self._pushed(trains))
            self._push(trains, changes, pulled, rows)
            return reply

        return tf.function(unit, autograph=False).get_concrete_function(rows, _MESSAGE)

    def _start(self, unit: Unit, message: np.ndarray) -> Future[Any]:
        messages.require_fit(message.nbytes, "the arguments of a unit")
        function, rows = unit
        with messages.reaching_tasks():
            value = self._coordinator.schedule(function, args=(rows, tf.constant(message)))
        return self._pool.submit(_await, value.get)

    def _start_each(self, unit: Unit, by_rank: Sequence[np.ndarray]) -> list[Future[Any]]:
        """`schedule` cannot choose a worker, but a function runs on the device under which it is called."""
        function, rows = unit

        def call(device: str, message: np.ndarray) -> Any:
            with tf.device(device):
                return _await(lambda: function(rows, tf.constant(message)))

        messages.require_fit(by_rank[0].nbytes, "the arguments of a unit")
        pairs = zip(self._callers.items(), by_rank, strict=True)
        return [caller.submit(call, device, message) for (device, caller), message in pairs]

    def _start_rounds(self) -> None:
        if tensorflow_setup.inter_op_threads() < _WAITING_CALLS:
            raise UserError(
                "the program runs a TensorFlow op as it is imported, which leaves the workers too few threads to wait "
                f"for each other. Move that op into a function, or give every task {THREADS_VARIABLE}={_WAITING_CALLS}."
            )
        rounds.start_on_cluster(list(self._callers), self._token, on_failure=self._end_rounds)

    def _end_rounds(self) -> None:
        if self._has_rounds:
            self._has_rounds = False
            for device in self._callers:
                self._pool.submit(_tell, device, "end_rounds", self._token)


def dismiss(chief: Task, tasks: Sequence[Task], leader: Task, why: str | int) -> int:
    """Connects to tasks that were started by hand and tells them to leave: with an exit status, or with a complaint."""
    spec = _prepare_to_connect(chief, tasks)
    with network.guarding(chief, warn=False):
        tf.config.experimental_connect_to_cluster(spec, job_name="chief", make_master_device_default=False)
    with ThreadPoolExecutor(len(tasks)) as pool:
        for device in _devices(tasks).values():
            pool.submit(_tell, device, "leave", {"leader": dataclasses.astuple(leader), "why": why})
    return 0


def prepare_coordinator() -> None:
    """Hides the GPUs and sizes the cluster's thread pools. It must come before this process's first op."""
    tensorflow_setup.claim_devices(cores=2, gpu=None, callers=_WAITING_CALLS)


@contextlib.contextmanager
def sizing_spawned_tasks() -> Iterator[None]:
    """A task that is spawned imports the program again, whose ops may come before anything can size its pools."""
    with contextlib.ExitStack() as stack:
        if tensorflow_setup.has_started() and THREADS_VARIABLE not in os.environ:
            os.environ[THREADS_VARIABLE] = str(_WAITING_CALLS)
            stack.callback(os.environ.pop, THREADS_VARIABLE)
        yield


def _prepare_to_connect(chief: Task, tasks: Sequence[Task]) -> tf.train.ClusterSpec:
    network.prepare(chief, [chief, *tasks])
    prepare_coordinator()
    return tf.train.ClusterSpec(addresses([chief, *tasks]))


def _devices(tasks: Sequence[Task]) -> dict[Task, str]:
    """Each task's CPU. Those that are present are numbered without gaps, whatever their own indices."""
    jobs = addresses(tasks)
    return {task: f"/job:{task.job}/task:{jobs[task.job].index(task.address)}/device:CPU:0" for task in tasks}


def _tell(device: str, kind: str, content: Any) -> Any:
    message = tf.constant(messages.encode([kind, content]))
    with tf.device(device):
        return _await(lambda: messages.call(message)[0])


def _await(reply: Callable[[], tf.Tensor]) -> Any:
    with messages.reaching_tasks():
        return messages.result_of(reply().numpy())
