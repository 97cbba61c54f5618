"""Finding a worker whose server answers probes but takes no calls.

TensorFlow can leave one so after its link has failed. Only the coordinator can tell, and only the supervisor can act.
"""

import multiprocessing
from collections.abc import Container, Sequence

from tfdist import watchdog
from tfdist.cluster import reaper
from tfdist.cluster.network import Task


class Silences:
    """How long each worker has been silent, as a share of the time that it may be, in memory that the two share."""

    def __init__(self, workers: int, step_timeout: float | None) -> None:
        self._shares = multiprocessing.RawArray("d", workers)
        self._step_timeout = step_timeout

    def add(self, index: int, seconds: float, was_heard: bool) -> None:
        """Counts more silence. A worker that this coordinator has heard may be in a call that holds Python's lock."""
        if was_heard:
            default = max([watchdog.PATIENT_SECONDS, *map(watchdog.default_limit, watchdog.history())])
        else:
            default = watchdog.FLOOR_SECONDS
        # If that call is an environment's, the worker's reaper should come first, since it can end the process.
        self._shares[index] += seconds / ((self._step_timeout or default) + 2 * reaper.GRACE_SECONDS)

    def clear(self, index: int) -> None:
        self._shares[index] = 0.0

    def culprit(self, workers: Sequence[Task], answering: Container[Task]) -> Task | None:
        """The worker that has been silent for too long. One that answers no probe is for `--peer_timeout` to judge."""
        for task in workers:
            if task not in answering:
                self.clear(task.index)
        worst = max(workers, key=lambda task: self._shares[task.index])
        return worst if self._shares[worst.index] >= 1 else None
