"""The hand-written schedulers.

Four are elastic: they choose each job's size, and return the counts of one round's active jobs.

Three are rigid: they give a job its request or nothing, and are fast enough for queues of any length.
Each serves jobs in order of a priority, least first. A waiting job's priority never changes, so waiting jobs stay in
heaps, one for each size of request, and a round touches only those that run, start or stop. The choice is made anew
only after a job arrives, ends or is demoted: in between, running jobs only move up the order, which changes nothing.
"""

import functools
import heapq
from collections.abc import Callable

import numpy as np

from tfdist.jit import Record, compiled, inner, inner_allocating
from tfdist.jobs.simulation import Entry, allocate, empty_heap
from tfdist.scheduler.config import RIGID
from tfdist.scheduler.simulator.cluster import GpuCluster, active_jobs, close_round, count_table, over, rate, run_job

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


_FIFO, _SRTF, _TIRESIAS = map(RIGID.index, ("fifo", "srtf", "tiresias"))
# Tiresias moves a job to its second queue after 16 GPU-hours.
_DEMOTION_SERVICE = 57_600.0
# Compiled code cannot be interrupted, so it returns to Python after it has run jobs this many times.
_WORK_PER_CALL = 50_000_000


def run_rigid(cluster: GpuCluster, name: str) -> None:
    """Plays a new cluster until it is over, under one of `RIGID`. Its `active_jobs` are not kept up to date."""
    sizes, size_of = np.unique(cluster.jobs["requested"], return_inverse=True)
    priorities = np.zeros(len(cluster.jobs))
    while not over(cluster):
        _run(cluster, RIGID.index(name), sizes, size_of, priorities, _WORK_PER_CALL)


@compiled
def _run(
    cluster: GpuCluster, scheduler: int, sizes: np.ndarray, size_of: np.ndarray, priorities: np.ndarray, max_work: int
) -> None:
    now, jobs = cluster.now, cluster.jobs
    waiting = [empty_heap() for _ in range(len(sizes))]
    running = empty_heap()
    queued = work = 0
    while not over(cluster) and work < max_work:
        while queued < now.admitted:
            job = jobs[queued]
            if not job.finished:
                if scheduler == _SRTF:
                    priorities[queued] = job.left / rate(cluster, job, job.requested)
                if job.held > 0:  # It was running when the previous call returned.
                    running.append((priorities[queued], queued))
                else:
                    heapq.heappush(waiting[size_of[queued]], (priorities[queued], queued))
            queued += 1
        running = _choose(cluster, scheduler != _FIFO, _in_order(cluster, running, priorities), waiting, sizes, size_of)

        finished, demoted = now.finished, False
        while not (over(cluster) or now.admitted > queued or now.finished > finished or demoted):
            gpus = 0
            for _, index in running:
                job = jobs[index]
                run_job(cluster, job, job.requested)
                gpus += job.requested
                if scheduler == _TIRESIAS and job.service >= _DEMOTION_SERVICE and priorities[index] == 0:
                    priorities[index] = now.round + 1
                    demoted = True
            close_round(cluster, queued - finished - len(running), gpus)
            work += len(running)
        if scheduler == _SRTF:
            for _, index in running:
                priorities[index] = jobs[index].left / rate(cluster, jobs[index], jobs[index].requested)


@inner_allocating
def _in_order(cluster: GpuCluster, running: list[Entry], priorities: np.ndarray) -> list[Entry]:
    """The unfinished jobs by their present priorities. Few have moved, so an insertion sort is the quickest."""
    ordered = empty_heap()
    for _, index in running:
        if not cluster.jobs[index].finished:
            entry, place = (priorities[index], index), len(ordered)
            ordered.append(entry)
            while place > 0 and entry < ordered[place - 1]:
                ordered[place] = ordered[place - 1]
                place -= 1
            ordered[place] = entry
    return ordered


@inner_allocating
def _choose(
    cluster: GpuCluster,
    backfill: bool,
    running: list[Entry],
    waiting: list[list[Entry]],
    sizes: np.ndarray,
    size_of: np.ndarray,
) -> list[Entry]:
    """Merges running and waiting jobs in order, and returns those that fit. The others wait."""
    chosen, free, place = empty_heap(), cluster.rules.capacity, 0
    first = _first_waiting(waiting, sizes, free)
    while first >= 0 or place < len(running):
        if place < len(running) and (first < 0 or running[place] < waiting[first][0]):
            entry = running[place]
            place += 1
            size = size_of[entry[1]]
            if sizes[size] <= free:
                chosen.append(entry)
                free -= sizes[size]
            else:
                cluster.jobs[entry[1]].held = 0
                heapq.heappush(waiting[size], entry)
        elif sizes[first] <= free:
            chosen.append(heapq.heappop(waiting[first]))
            free -= sizes[first]
            first = _first_waiting(waiting, sizes, free if backfill else cluster.rules.capacity)
        elif backfill:
            first = _first_waiting(waiting, sizes, free)
        else:
            first = -1
    return chosen


@inner_allocating
def _first_waiting(waiting: list[list[Entry]], sizes: np.ndarray, most: int) -> int:
    """The heap with the first of the jobs that request at most `most` GPUs, or -1."""
    first = -1
    for size in range(len(sizes)):
        if sizes[size] > most:
            break
        if waiting[size] and (first < 0 or waiting[size][0] < waiting[first][0]):
            first = size
    return first
