"""The object that does a system's work in a worker's process, and the host that keeps it running."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from tfdist.cluster import messages
from tfdist.cluster.config import ClusterConfig
from tfdist.cluster.groups import Group
from tfdist.cluster.processes import RestartBudget, release_free_memory
from tfdist.cluster.replica import Replica, no_changes
from tfdist.console import say
from tfdist.errors import TfdistError, UserError

C = TypeVar("C", bound=ClusterConfig)
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class WorkerContext:
    """What a worker is given.

    Attributes:
        index: Its task index, which stays the same when other workers come and go.
        count: How many workers the cluster has when all are present.
        replicas: Its copy of each group, by name.
        rng: Seeded from `--seed`, the index and the step at which it joined.
    """

    index: int
    count: int
    replicas: Mapping[str, Replica]
    rng: np.random.Generator
    _opened: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack, init=False, repr=False)

    def closing(self, resource: T) -> T:
        """Returns `resource`, whose `close()` is called after the worker's own, or when the constructor fails."""
        self._opened.enter_context(contextlib.closing(resource))  # type: ignore[type-var]
        return resource


class Worker(Generic[C]):
    """Owns a worker's environments, replay and compiled functions. Each public method is a unit of work.

    A unit may reach any worker, and is done again if its worker is lost. So it uses only what it is passed or collects
    itself, and returns what happened. Arguments and results are dictionaries, lists, numbers, text and NumPy arrays.
    After an exception the worker is closed and built anew. Compile in `__init__`, which is not counted as training.
    """

    def __init__(self, config: C, context: WorkerContext) -> None:
        self.config = config
        self.context = context

    def close(self) -> None:
        """Releases the environments."""


class Blueprint(Protocol):
    """The part of a system's class that its tasks need."""

    name: str
    config_class: type[Any]
    worker_class: type[Worker[Any]]

    def groups(self, config: Any) -> Sequence[Group]: ...


class WorkerHost:
    """Runs units on a `Worker`: loads its replicas, calls it, and hands back its changes."""

    def __init__(self, system: Blueprint, index: int) -> None:
        self._system = system
        self._index = index
        # A unit sent by a coordinator that has since been replaced may still be running.
        self._lock = threading.Lock()
        self._worker: Worker[Any] | None = None
        self._identity: object = None

    def prepare(self, settings: dict[str, Any], count: int, entropy: list[int], run: str) -> np.ndarray:
        """Builds the worker and returns the reply. One built for the same run is kept, replay and all."""
        with self._lock:
            if self._identity != (run, settings, count):
                self.close()
                self._identity = (run, settings, count)
                self._config = self._system.config_class.from_dict(settings)
                self._budget = RestartBudget(self._config.max_env_restarts)
                self._groups = {group.name: group for group in self._system.groups(self._config)}
                replicas = {name: Replica(group) for name, group in self._groups.items()}
                rng = np.random.default_rng([*entropy, self._index])
                self._context = WorkerContext(self._index, count, replicas, rng)
            try:
                self._persevere(lambda worker: None)
            except TfdistError as error:
                return messages.failure(error)
            return messages.success(None)

    def run(self, request: dict[str, Any], vectors: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Does one unit. Returns the reply, then the vectors to push."""
        with self._lock:
            if self._identity is None:
                raise RuntimeError("this worker has been restarted")  # So is the coordinator, which then prepares it.
            try:
                return self._persevere(lambda worker: self._unit(worker, vectors, **request))
            except TfdistError as error:
                nothing = [vector for name in request["trains"] for vector in no_changes(self._groups[name])]
                return [messages.failure(error), *nothing]

    def close(self) -> None:
        """Closes the worker, whatever state an exception left it in."""
        worker, self._worker = self._worker, None
        if worker is not None:
            with contextlib.suppress(Exception):
                worker.close()
        if self._identity is not None:
            with contextlib.suppress(Exception):
                self._context._opened.close()

    def _unit(
        self,
        worker: Worker[Any],
        vectors: Sequence[np.ndarray],
        method: str,
        arguments: dict[str, Any],
        reads: list[str],
        trains: list[str],
    ) -> list[np.ndarray]:
        replicas, remaining = self._context.replicas, iter(vectors)
        pulled = {
            name: list(itertools.islice(remaining, self._groups[name].pulled(training=name in trains)))
            for name in reads + trains
        }
        for name, group_vectors in pulled.items():
            replicas[name].load(group_vectors)
        reply = messages.success(getattr(worker, method)(**arguments))
        return [reply, *(vector for name in trains for vector in replicas[name].changes(pulled[name][0]))]

    def _persevere(self, work: Callable[[Worker[Any]], T]) -> T:
        """Calls `work` with the worker, which is built anew after each exception until the budget is spent."""
        while True:
            try:
                if self._worker is None:
                    self._worker = self._system.worker_class(self._config, self._context)
                    release_free_memory()
                return work(self._worker)
            except UserError as error:
                raise UserError(f"worker {self._index}: {error}") from None
            except Exception as error:
                self.close()
                if not self._budget.take():
                    raise TfdistError(
                        f"worker {self._index} failed, and --max_env_restarts={self._config.max_env_restarts} is used "
                        f"up. Its last error:\n{traceback.format_exc().rstrip()}"
                    ) from None
                say(f"worker {self._index}: {type(error).__name__}: {error}. Rebuilding its environments.")
