"""What it takes to run a unit of work, whether on a cluster (`cluster_executor`) or here (`thread_executor`)."""

import abc
import itertools
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.cluster import rpc
from tfdist.cluster.groups import Group
from tfdist.cluster.network import Task
from tfdist.cluster.shared import SharedGroup
from tfdist.cluster.tables import ROWS, SharedTable
from tfdist.console import log
from tfdist.errors import DisconnectedError
from tfdist.nn.layout import Arrays

Names = tuple[str, ...]
Rows = dict[str, Any]  # For each sparse group of a unit, the ids that it names, or their sorted distinct rows.
Route = tuple[int, int] | None  # For a unit that sends a message, the indices of its worker and of the recipient.
Unit = tuple[Any, Rows]  # What `_compile` made, and the rows to call it with.
Pulled = list[list[tf.Tensor]]  # The vectors of each group that a unit reads, then of each that it trains.
STALL_SECONDS = 30.0
_LOOKS = 30  # How often a worker is asked for its activity in that time.


class Executor(abc.ABC):
    """Holds the shared variables and runs units. A unit is one pull, one call of a worker's method, and one push.

    Attributes:
        indices: The task index of each worker that is present.
        tasks: The ps and worker tasks in use; none on threads.
        notice: What the session tells the worker's host with each unit. See `WorkerHost.run`.
    """

    indices: Sequence[int]
    tasks: Sequence[Task] = ()
    _strategy: tf.distribute.Strategy

    def __init__(self) -> None:
        self.groups: dict[str, SharedGroup] = {}
        self.notice: dict[str, Any] = {}
        self._units: dict[tuple[Names, Names, Route], Any] = {}
        self._closed, self._disconnected = threading.Event(), threading.Event()
        self._token = uuid.uuid4().hex  # Tells this coordinator's rounds from those of one that it replaces.
        self._has_rounds = False

    @property
    def workers(self) -> int:
        """How many units can run at once."""
        return len(self.indices)

    def create(self, groups: Sequence[Group], values: Arrays) -> None:
        """Creates the shared variables, from `values` by checkpoint name."""
        ps_tasks = max(sum(task.job == "ps" for task in self.tasks), 1)
        with rpc.reaching_tasks():
            for group in groups:
                kind = SharedTable if group.sparse else SharedGroup
                self.groups[group.name] = kind(group, values, self._strategy, ps_tasks)
        for shared in self.groups.values():
            shared.read_all()  # Registers the function with every task now, so that a save needs only the ps.

    def submit(self, method: str, arguments: dict[str, Any], reads: Names, trains: Names, ids: Rows) -> Future[Any]:
        """Sends a unit to the next free worker."""
        unit, request = self._request(method, arguments, reads, trains, ids)
        return self._start(unit, rpc.encode(["unit", request]))

    def submit_to(
        self,
        worker: int,
        method: str,
        arguments: dict[str, Any],
        reads: Names,
        trains: Names,
        ids: Rows,
        to: int | None,
    ) -> Future[Any]:
        """Sends a unit to the worker of that index. With `to`, its result's "message" goes to that worker's inbox."""
        route = None if to is None else (worker, to)
        unit, request = self._request(method, arguments, reads, trains, ids, route)
        return self._start_on(worker, unit, rpc.encode(["unit", {**request, "sends": bool(route)}]), route)

    def submit_each(
        self, method: str, arguments: dict[str, Any], reads: Names, trains: Names, ids: Rows, with_peers: bool
    ) -> list[Future[Any]]:
        """Sends a unit to every worker."""
        unit, request = self._request(method, arguments, reads, trains, ids)
        if not with_peers:
            message = rpc.encode(["unit", request])
            return [self._start_on(worker, unit, message) for worker in self.indices]
        if self.workers > 1 and not self._has_rounds:
            self._has_rounds = True
            self._start_rounds()
        units = [
            self._start_on(worker, unit, rpc.encode(["unit", {**request, "place": (rank, self.workers, self._token)}]))
            for rank, worker in enumerate(self.indices)
        ]
        for started in units:  # The others would wait for ever for a worker that has failed.
            started.add_done_callback(lambda done: done.exception() and self._end_rounds())
        return units

    def _request(
        self, method: str, arguments: dict[str, Any], reads: Names, trains: Names, ids: Rows, route: Route = None
    ) -> tuple[Unit, Any]:
        key = (tuple(name for name in reads if name not in trains), trains, route)
        if key not in self._units:
            self._units[key] = self._compile(*key, dict.fromkeys(ids, ROWS))
        rows = {name: tf.constant(np.unique(named)) for name, named in ids.items()}
        request = {"method": method, "arguments": arguments, "reads": key[0], "trains": trains, "ids": ids}
        return (self._units[key], rows), {**request, "notice": self.notice}

    def _watch(self, index: int, activity: Callable[[], Future[Any]]) -> None:
        """Starts to ask a worker what it is doing, and names it after each `STALL_SECONDS` without progress."""

        def watch() -> None:
            asked, mark, looks = None, None, 0
            while not self._closed.wait(STALL_SECONDS / _LOOKS):
                if asked is None or asked.done():
                    asked = activity()
                try:
                    now, where = asked.result(timeout=STALL_SECONDS / _LOOKS / 4) or (None, "")
                except TimeoutError:
                    now, where = "silent", "and its Python does not answer"
                    self._on_silence(index, STALL_SECONDS / _LOOKS)
                except DisconnectedError:
                    self._disconnected.set()
                    return
                mark, looks = now, looks + 1 if now == mark else 0
                if mark is not None and looks and looks % _LOOKS == 0:
                    log.info(f"Still waiting for worker {index}, after {looks * STALL_SECONDS / _LOOKS:.0f} s {where}.")

        threading.Thread(target=watch, daemon=True).start()

    def _on_silence(self, index: int, seconds: float) -> None:  # noqa: B027 (a thread always answers)
        """Hears that a worker's answer has been missing for so many more seconds."""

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
    def _compile(self, reads: Names, trains: Names, route: Route, rows: Rows) -> Any: ...

    @abc.abstractmethod
    def _start(self, unit: Unit, message: np.ndarray) -> Future[Any]: ...

    @abc.abstractmethod
    def _start_on(self, worker: int, unit: Unit, message: np.ndarray, route: Route = None) -> Future[Any]: ...

    @abc.abstractmethod
    def _start_rounds(self) -> None: ...

    @abc.abstractmethod
    def _end_rounds(self) -> None: ...
