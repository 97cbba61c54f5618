"""Finding a worker whose server answers probes but takes no calls.

A server has few threads for calls, and a call that never returns keeps one, even after its coordinator is gone. The
coordinator notices such a worker, since it asks each for its activity every second. But it cannot ask while TensorFlow
waits for that very worker, to connect or to register a function. Then the supervisor makes a call of its own.
"""

import ctypes
import multiprocessing
import time
from collections.abc import Sequence

from tfdist import watchdog
from tfdist.cluster import network, reaper
from tfdist.cluster.network import Task
from tfdist.cluster.private import PrivateNetwork

_REPORT_SECONDS = 3.0  # A coordinator that is able to ask reports on each worker more often than this.


class _Silence(ctypes.Structure):
    """For how long a worker has taken no call, for how long it may, and when the coordinator last reported on it."""

    _fields_ = (("seconds", ctypes.c_double), ("limit", ctypes.c_double), ("reported", ctypes.c_double))


class Silences:
    """The silence of each worker, by its index, in memory that the supervisor shares with one coordinator."""

    def __init__(self, workers: int, step_timeout: float | None) -> None:
        self._workers = multiprocessing.RawArray(_Silence, [(0.0, watchdog.FLOOR_SECONDS, time.monotonic())] * workers)
        self._step_timeout = step_timeout

    def report_answer(self, index: int) -> None:
        """From now on the worker may be silent for longer, since its units may hold Python's lock."""
        limit = max([watchdog.PATIENT_SECONDS, *map(watchdog.default_limit, watchdog.history())])
        self._workers[index] = 0.0, limit, time.monotonic()

    def report_silence(self, index: int, seconds: float) -> None:
        self._workers[index].seconds += seconds
        self._workers[index].reported = time.monotonic()

    def culprit(self, workers: Sequence[Task], answering: set[Task], private: PrivateNetwork | None) -> Task | None:
        """A worker that has taken no call for too long. One that answers no probe is for `--peer_timeout` to judge."""
        for task in set(workers) - answering:
            self._workers[task.index].seconds = 0.0
        workers, due = [task for task in workers if task in answering], time.monotonic() - _REPORT_SECONDS
        unreported = [task for task in workers if self._workers[task.index].reported < due]
        answers = network.side_by_side(lambda task: network.takes_calls(task, private), unreported)
        for task, has_answered in zip(unreported, answers, strict=True):
            if not has_answered:
                self._workers[task.index].seconds += network.PROBE_SECONDS
        return next(filter(self._is_overdue, workers), None)

    def _is_overdue(self, task: Task) -> bool:
        # If an environment has hung, the worker's reaper should act first, since it can say where and end the process.
        silence = self._workers[task.index]
        return silence.seconds >= (self._step_timeout or silence.limit) + 2 * reaper.GRACE_SECONDS
