"""What both simulators need: an allocator of GPUs, and the result of a scheduler with the figures that judge it."""

import dataclasses
import heapq
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdist.errors import UserError
from tfdist.jit import compiled, inner, inner_allocating

# A heap entry holds what to minimise, and the job, which breaks ties. All heaps share it, so numba compiles it once.
Entry = tuple[float, int]


@inner_allocating
def empty_heap() -> list[Entry]:
    """An empty list whose type numba can tell."""
    return [(0.0, 0) for _ in range(0)]


@compiled
def allocate(values: np.ndarray, capacity: int) -> np.ndarray:
    """Starts every job at 0 GPUs, and makes the move with the largest gain per GPU while one fits and gains.

    A move takes one job up to any larger count, so a dip in its values is no obstacle. Ties go to the earlier job, then
    to the smaller count.

    Args:
        values: [job, count] what the count is worth to the job, or -inf if the job cannot have it. Column 0 is finite.
        capacity: GPUs to share out.

    Returns:
        Each job's count.
    """
    counts, targets = np.zeros(len(values), np.int64), np.zeros(len(values), np.int64)
    free, heap = capacity, empty_heap()
    for job in range(len(values)):
        gain, targets[job] = _best_move(values[job], 0, free)
        if gain > 0:
            heapq.heappush(heap, (-gain, job))
    while heap and free > 0:
        # A job's best move only gets worse as GPUs run out, so one that no longer fits is replaced when it comes up.
        _, job = heapq.heappop(heap)
        if targets[job] - counts[job] <= free:
            free -= targets[job] - counts[job]
            counts[job] = targets[job]
        gain, targets[job] = _best_move(values[job], counts[job], free)
        if gain > 0:
            heapq.heappush(heap, (-gain, job))
    return counts


@inner
def _best_move(values: np.ndarray, count: int, free: int) -> tuple[float, int]:
    best_gain, best_target = 0.0, count
    for target in range(count + 1, min(count + free + 1, len(values))):
        gain = (values[target] - values[count]) / (target - count)
        if gain > best_gain:
            best_gain, best_target = gain, target
    return best_gain, best_target


class SchedulerError(UserError):
    """A scheduler does not finish its jobs, or a user's has raised an exception or broken the rules."""


@dataclasses.dataclass(frozen=True, eq=False)
class SchedulerResult:
    """One scheduler on one workload.

    Attributes:
        workload: Its name.
        jobs: The columns of `--jobs_out`, with id, model, jct and rho among them.
        bin_edges: The times that bound the bins of the next two.
        waiting: The mean number of jobs that hold nothing.
        utilisation: The mean share in use, by kind of resource.
    """

    workload: str
    jobs: Mapping[str, Any]
    bin_edges: np.ndarray
    waiting: np.ndarray
    utilisation: Mapping[str, np.ndarray]


def pooled(results: Sequence[SchedulerResult], column: str) -> np.ndarray:
    """One column of numbers for the jobs of all workloads."""
    return np.concatenate([result.jobs[column] for result in results])


def tail_and_fairness(results: Sequence[SchedulerResult]) -> dict[str, float]:
    """The p99 JCT and the largest rho over all workloads' jobs, and the mean of the workloads' mean rho."""
    return {
        "p99_jct": float(np.percentile(pooled(results, "jct"), 99)),
        "mean_rho": float(np.mean([result.jobs["rho"].mean() for result in results])),
        "max_rho": float(pooled(results, "rho").max()),
    }


def mean_contention(submit_times: np.ndarray, end_times: np.ndarray) -> np.ndarray:
    """For each job, the time-average number of submitted, unfinished jobs over its life, itself included."""
    times = np.concatenate([submit_times, end_times])
    order = np.argsort(times, kind="stable")
    present = np.cumsum(np.where(order < len(submit_times), 1, -1))
    job_seconds = np.zeros(len(times))
    job_seconds[order[1:]] = np.cumsum(present[:-1] * np.diff(times[order]))
    at_submit, at_end = np.split(job_seconds, 2)
    lives = end_times - submit_times
    return np.maximum(np.divide(at_end - at_submit, lives, out=np.ones(len(lives)), where=lives > 0), 1)
