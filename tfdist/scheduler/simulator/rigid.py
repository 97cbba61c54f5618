"""The three schedulers that give a job its request or nothing, fast enough for queues of any length.

Each serves jobs in order of a priority, least first. A waiting job's priority never changes, so waiting jobs stay in
heaps, one for each size of request, and a round touches only those that run, start or stop. The choice is made anew
only after a job arrives, ends or is demoted: in between, running jobs only move up the order, which changes nothing.
"""

import heapq

import numpy as np

from tfdist.jit import compiled, inner_allocating
from tfdist.jobs.allocator import Entry, empty_heap
from tfdist.scheduler.simulator.cluster import GpuCluster, close_round, over, rate, run_job
from tfdist.scheduler.simulator.settings import RIGID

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
