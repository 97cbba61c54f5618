"""The four schedulers that choose each job's size. Each returns the counts of one round's active jobs."""

import functools
import heapq
from collections.abc import Callable

import numpy as np

from tfdist.jit import Record, compiled, inner
from tfdist.jobs.allocator import allocate, empty_heap
from tfdist.scheduler.simulator.cluster import GpuCluster, active_jobs, count_table, rate

# Without a job's length, `elastic_blind` expects it to need as much again as it has had, and this many GPU-seconds.
_PRIOR_SERVICE = 3600.0


@compiled
def drf(cluster: GpuCluster) -> np.ndarray:
    """Equal shares: always serves the job that holds the least, up to its fastest count."""
    active, free, heap = active_jobs(cluster), cluster.rules.capacity, empty_heap()
    counts = np.zeros(len(active), np.int64)
    for row in range(len(active)):
        heapq.heappush(heap, (0.0, row))
    while heap and free > 0:
        _, row = heapq.heappop(heap)
        job = cluster.jobs[active[row]]
        target = _next_count(cluster, job, counts[row])
        if target <= job.fastest and target - counts[row] <= free:
            free -= target - counts[row]
            counts[row] = target
            heapq.heappush(heap, (float(target), row))
    return counts


@compiled
def optimus(cluster: GpuCluster) -> np.ndarray:
    """Starts jobs in order, and then gives each GPU to the job whose remaining time it shortens most."""
    active, free, heap = active_jobs(cluster), cluster.rules.capacity, empty_heap()
    counts = np.zeros(len(active), np.int64)
    for row, index in enumerate(active):
        job = cluster.jobs[index]
        if job.smallest <= free:
            free -= job.smallest
            counts[row] = job.smallest
            heapq.heappush(heap, (-_seconds_saved(cluster, job, counts[row]), row))
    while heap and heap[0][0] < 0 and free > 0:
        _, row = heapq.heappop(heap)
        job = cluster.jobs[active[row]]
        target = _next_count(cluster, job, counts[row])
        if target - counts[row] <= free:
            free -= target - counts[row]
            counts[row] = target
            heapq.heappush(heap, (-_seconds_saved(cluster, job, target), row))
    return counts


@inner
def _next_count(cluster: GpuCluster, job: Record, count: int) -> int:
    """The job's next count above `count`, or one past its largest."""
    count = max(count + 1, job.smallest)
    while count < job.largest and rate(cluster, job, count) == 0:
        count += 1
    return count


@inner
def _seconds_saved(cluster: GpuCluster, job: Record, count: int) -> float:
    """What the step to the job's next count saves, for each GPU that it takes."""
    if count == job.largest:
        return 0.0
    target = _next_count(cluster, job, count)
    return job.left * (1 / rate(cluster, job, count) - 1 / rate(cluster, job, target)) / (target - count)


@compiled
def work_left(cluster: GpuCluster, known: bool) -> np.ndarray:
    """Each active job's seconds left on one GPU, or if lengths are not `known` a guess from its service."""
    works = np.empty(len(active_jobs(cluster)))
    for row, index in enumerate(active_jobs(cluster)):
        job = cluster.jobs[index]
        works[row] = job.left / job.unit_rate if known else job.service + _PRIOR_SERVICE
    return works


@compiled
def allocate_bids(cluster: GpuCluster, works: np.ndarray, bids: np.ndarray) -> np.ndarray:
    """The active jobs' counts, when each job's row of `bids` says that a count is worth weight * speedup^power to it.

    A change of count is worth less. It spreads a restart over the job's work, and only `keep` of its speedup counts, so
    that jobs do not change back and forth.

    Args:
        cluster: At the start of a round.
        works: From `work_left`.
        bids: [active job, 3] the weight, the power and keep.
    """
    values = count_table(cluster, -np.inf)
    for row, index in enumerate(active_jobs(cluster)):
        job, work = cluster.jobs[index], works[row]
        weight, power, keep = bids[row, 0], bids[row, 1], bids[row, 2]
        values[row, 0] = best = 0.0
        for count in range(job.smallest, job.fastest + 1):
            speedup = rate(cluster, job, count) / job.unit_rate
            if speedup > best:  # More GPUs for no more speed are never chosen.
                best = speedup
                if count != job.held:
                    speedup = work / (work / (keep * speedup) + cluster.rules.restart_seconds)
                values[row, count] = weight * speedup**power
    return allocate(values, cluster.rules.capacity)


def heuristic_bids(works: np.ndarray, known: bool) -> np.ndarray:
    """What `elastic_known` and `elastic_blind` bid. Short jobs that scale well come first."""
    bids = np.empty((len(works), 3))
    bids[:, 0] = works**-0.3
    bids[:, 1:] = (1.1, 0.95) if known else (1.0, 0.8)
    return bids


def _elastic(cluster: GpuCluster, known: bool) -> np.ndarray:
    works = work_left(cluster, known)
    return allocate_bids(cluster, works, heuristic_bids(works, known))


SCHEDULERS: dict[str, Callable[[GpuCluster], np.ndarray]] = {
    "drf": drf,
    "optimus": optimus,
    "elastic_blind": functools.partial(_elastic, known=False),
    "elastic_known": functools.partial(_elastic, known=True),
}
