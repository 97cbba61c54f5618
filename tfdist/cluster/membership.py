"""Starting a cluster's processes, finding which tasks are alive and take calls, and restarting the lost ones."""

import collections
import ctypes
import functools
import multiprocessing
import time
from collections.abc import Callable, Sequence
from typing import Any

from tfdist.cluster import network, tensorflow_setup
from tfdist.cluster.config import RESTART_WINDOW_SECONDS, ClusterConfig
from tfdist.cluster.network import Task
from tfdist.cluster.spec import Cluster
from tfdist.console import log
from tfdist.errors import TfdistError, UserError
from tfdist.process import private_network, reaper, signals, watchdog
from tfdist.process.children import Child, Main
from tfdist.process.private_network import PrivateNetwork
from tfdist.settings import registry

Serve = Callable[[Task, bool], int]  # Runs a task, given whether an earlier process of it has hung.
_EXPULSION_SECONDS = 600.0
_REPORT_SECONDS = 3.0  # A coordinator that is able to ask reports on each worker more often than this.


def start_process(name: str, function: Main, network: PrivateNetwork | None = None) -> Child:
    """Runs `function` in a child that has TensorFlow and this process's flags.

    The child is forked where that is safe, since sharing the imported TensorFlow saves seconds and most of its memory.
    """
    main = functools.partial(_with_tensorflow, function, registry.snapshot())
    join = functools.partial(private_network.join, network.entrance) if network else None
    with private_network.spawning_into(network.entrance if network else None):
        return Child(name, main, fork=tensorflow_setup.can_fork(), prepare=join)


def _with_tensorflow(function: Main, flags: Any) -> int:
    tensorflow_setup.quiet_tensorflow()
    registry.adopt(flags)
    return function()


class RestartBudget:
    """Allows so many restarts in any ten minutes: a crash loop ends, and a week-long run survives the odd fault."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._hung_seconds = 0.0
        self._times: collections.deque[float] = collections.deque()

    def take(self, hung_seconds: float = 0.0) -> bool:
        """Counts a restart, and returns False if none was left.

        The time spent waiting for a hung call is not part of the ten minutes, or a loop of hangs would never end.
        """
        self._hung_seconds += hung_seconds
        now = time.monotonic() - self._hung_seconds
        while self._times and now - self._times[0] > RESTART_WINDOW_SECONDS:
            self._times.popleft()
        if len(self._times) >= self._limit:
            return False
        self._times.append(now)
        return True


class Membership:
    """The ps and worker tasks as the supervisor last saw them.

    Attributes:
        answering: The tasks that answered the latest probe.
    """

    def __init__(self, cluster: Cluster, config: ClusterConfig, serve: Serve, private: PrivateNetwork | None) -> None:
        self.answering: set[Task] = set()
        self._cluster = cluster
        self._config = config
        self._serve = serve
        self._private = private
        self._children: dict[Task, Child] = {}
        self._budgets = {task: RestartBudget(config.max_restarts) for task in cluster.owned}
        # When each task that is thought to be alive counts as lost if it stays silent.
        self._answer_by: dict[Task, float] = {}
        self._starting: set[Task] = set()
        self._have_hung: set[Task] = set()
        self._expelled_until: dict[Task, float] = {}

    def start(self) -> None:
        """Starts the tasks that this process owns."""
        for task in self._cluster.owned:
            self._start(task)

    def close(self) -> None:
        """Ends the tasks that this process owns."""
        for child in self._children.values():
            child.send(signals.LEAVE)
        for child in self._children.values():
            child.end(patience=3)

    def is_foreign(self, task: Task) -> bool:
        """Whether someone else starts the task."""
        return task not in self._budgets

    def is_starting(self, task: Task) -> bool:
        """Whether this process has just started the task and not heard from it yet."""
        return task in self._starting

    def update(self) -> set[Task]:
        """Probes every task, and returns those that have just been lost. Owned ones are started again."""
        answers = network.probe_all(self._cluster.servers, self._private)
        for task, until in list(self._expelled_until.items()):
            if answers[task] is network.Liveness.REFUSED or time.monotonic() > until:
                del self._expelled_until[task]
            else:
                answers[task] = network.Liveness.SILENT
        self.answering = {task for task, answer in answers.items() if answer is network.Liveness.PRESENT}
        self._starting -= self.answering
        self._answer_by.update(dict.fromkeys(self.answering, time.monotonic() + self._config.peer_timeout))
        lost = {task: fate for task in self._answer_by if (fate := self._fate(task, answers[task]))}
        for task, fate in lost.items():
            self._lose(task, fate)
        return set(lost)

    def expel(self, task: Task) -> None:
        """Loses a worker that takes no calls, though it answers probes.

        One that someone else has started cannot be told to leave. It is left out until it has ended, or for a while.
        """
        if self.is_foreign(task):
            self._expelled_until[task] = time.monotonic() + _EXPULSION_SECONDS
        advice = ". Start it again" if self.is_foreign(task) else ""
        self._lose(task, f"has not taken a call for too long (--step_timeout){advice}", has_hung=True)

    def is_expelled(self, task: Task) -> bool:
        """Whether the task is left out because a call to it would never return."""
        return task in self._expelled_until

    def _fate(self, task: Task, answer: network.Liveness) -> str | None:
        if task in self._children and not self._children[task].is_alive:
            return self._children[task].fate
        if answer is network.Liveness.REFUSED and self.is_foreign(task):
            return "is gone"
        if answer is not network.Liveness.PRESENT and time.monotonic() > self._answer_by[task]:
            return "did not start" if self.is_starting(task) else f"has been silent for {self._config.peer_timeout:g} s"
        return None

    def _lose(self, task: Task, fate: str, has_hung: bool = False) -> None:
        del self._answer_by[task]
        self.answering.discard(task)
        self._starting.discard(task)
        if self.is_foreign(task):
            log.warning(f"{task} {fate}.")
            return
        child = self._children.pop(task)
        child.end()
        if child.result == UserError.exit_status:
            raise child.error
        if has_hung := has_hung or child.has_hung:
            self._have_hung.add(task)
        if self._budgets[task].take(self._config.hang_seconds if has_hung else 0.0):
            log.warning(f"{task} {fate}; starting it again.")
            self._start(task)
            return
        spent = f"{task} {fate}, and --max_restarts={self._config.max_restarts} is used up"
        others = [other for other in self._cluster.workers if other in self._children]
        if task.job == "ps" or not others:
            raise TfdistError(f"{spent}. Run again to resume from the newest checkpoint.")
        log.warning(f"{spent}; leaving it out.")

    def _start(self, task: Task) -> None:
        serve = functools.partial(self._serve, task, task in self._have_hung)
        self._children[task] = start_process(f"tfdist-{task.job}{task.index}", serve, self._private)
        self._answer_by[task] = time.monotonic() + self._config.startup_timeout
        self._starting.add(task)


class _Silence(ctypes.Structure):
    """For how long a worker has taken no call, for how long it may, and when the coordinator last reported on it."""

    _fields_ = (("seconds", ctypes.c_double), ("limit", ctypes.c_double), ("reported", ctypes.c_double))


class Silences:
    """Finds a worker whose server answers probes but takes no calls. The supervisor shares it with one coordinator.

    A server has few threads for calls, and a call that never returns keeps one, even after its coordinator is gone.
    The coordinator notices such a worker, since it asks each for its activity every second. But it cannot ask while
    TensorFlow waits for that very worker, to connect or to register a function. Then the supervisor makes a call.
    """

    def __init__(self, workers: int, step_timeout: float | None) -> None:
        self._workers = multiprocessing.RawArray(_Silence, [(0.0, watchdog.FLOOR_SECONDS, time.monotonic())] * workers)
        self._step_timeout = step_timeout

    def report_answer(self, index: int) -> None:
        """From now on the worker may be silent for longer, since its units may hold Python's lock."""
        limit = max([watchdog.PATIENT_SECONDS, *map(watchdog.default_limit, watchdog.history())])
        self._workers[index] = _Silence(0.0, limit, time.monotonic())

    def report_silence(self, index: int, seconds: float) -> None:
        self._workers[index].seconds += seconds
        self._workers[index].reported = time.monotonic()

    def culprit(self, workers: Sequence[Task], answering: set[Task], private: PrivateNetwork | None) -> Task | None:
        """A worker that has taken no call for too long. One that answers no probe is for `--peer_timeout` to judge."""
        for task in set(workers) - answering:
            self._workers[task.index].seconds = 0.0
        workers, due = [task for task in workers if task in answering], time.monotonic() - _REPORT_SECONDS
        unreported = [task for task in workers if self._workers[task.index].reported < due]
        answers = network.map_on_threads(lambda task: network.takes_calls(task, private), unreported)
        for task, has_answered in zip(unreported, answers, strict=True):
            if not has_answered:
                self._workers[task.index].seconds += network.PROBE_SECONDS
        return next(filter(self._is_overdue, workers), None)

    def _is_overdue(self, task: Task) -> bool:
        # If an environment has hung, the worker's reaper should act first, since it can say where and end the process.
        silence = self._workers[task.index]
        return silence.seconds >= (self._step_timeout or silence.limit) + 2 * reaper.GRACE_SECONDS
