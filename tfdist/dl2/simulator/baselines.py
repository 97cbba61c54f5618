"""The five hand-written schedulers. Each hands out the tasks of one open slot."""

import functools
import heapq
from collections.abc import Callable

import numpy as np

from tfdist.dl2.simulator.cluster import (
    BUNDLE,
    CPU,
    GPU,
    PS,
    WORKER,
    NodeCluster,
    below_cap,
    demand,
    dominant_share,
    epochs_per_slot,
    least_used_node,
    place,
    remaining,
    request,
)
from tfdist.dl2.simulator.models import MODELS
from tfdist.jit import compiled, inner, inner_allocating
from tfdist.jobs.simulation import Entry, empty_heap

_NUM_MODELS = len(MODELS)
# What Optimus bids for a job's first worker and first ps task, without which it cannot run at all.
_ESSENTIAL = 2.0**31 - 1


@inner
def _unit(cluster: NodeCluster) -> int:
    """The kind of request that every heuristic but Optimus makes."""
    return BUNDLE if cluster.rules.ps_worker else WORKER


@compiled
def drf(cluster: NodeCluster, rng: np.random.Generator) -> None:
    """Dominant resource fairness: always serves the job with the smallest share."""
    heap = empty_heap()
    for index in cluster.present[: cluster.now.present]:
        heapq.heappush(heap, (0.0, cluster.jobs[index].seniority))
    while heap:
        _, seniority = heapq.heappop(heap)
        index = cluster.by_arrival[seniority]
        if not request(cluster, index, _unit(cluster)):
            return
        job = cluster.jobs[index]
        if job.workers < cluster.rules.max_tasks:
            heapq.heappush(heap, (dominant_share(cluster, job), seniority))


@compiled
def fill_in_order(cluster: NodeCluster, rng: np.random.Generator, by_progress: bool) -> None:
    """Fills each job to the cap. FIFO starts with the oldest, and SRTF with the least fraction (not time) left."""
    heap = empty_heap()
    for index in cluster.present[: cluster.now.present]:
        job = cluster.jobs[index]
        heapq.heappush(heap, (remaining(job) if by_progress else 0.0, job.seniority))
    while heap:
        _, seniority = heapq.heappop(heap)
        for _ in range(cluster.rules.max_tasks):
            if not request(cluster, cluster.by_arrival[seniority], _unit(cluster)):
                return


@compiled
def tetris(cluster: NodeCluster, rng: np.random.Generator) -> None:
    """Packs node after node with the job that scores highest on fit with the node plus work left.

    Jobs of one model fit a node equally well, so only each model's jobs with the most work left need a score.
    """
    unit, jobs, count = _unit(cluster), cluster.jobs, cluster.now.present
    all_cpus = all_gpus = 0
    all_work = 0.0
    for index in cluster.present[:count]:
        cpus, gpus = demand(jobs[index], unit)
        all_cpus += cpus
        all_gpus += gpus
        all_work += (cpus + gpus) * remaining(jobs[index])
    heaps = [empty_heap() for _ in range(_NUM_MODELS)]
    for index in cluster.present[:count]:
        # Rounding makes a tie of two jobs that had the same allocations in a different order.
        work = np.rint(remaining(jobs[index]) * 1e11)
        # When overrunning jobs make the total negative, so is the weight of work in the score.
        heapq.heappush(heaps[jobs[index].model], (-np.sign(all_work) * work, index))

    for node in range(len(cluster.used)):
        while True:
            free_cpus = cluster.rules.node_size - cluster.used[node, CPU]
            free_gpus = cluster.rules.node_size - cluster.used[node, GPU]
            mean_fit = (free_cpus * all_cpus + free_gpus * all_gpus) / count
            best = _best_job(cluster, heaps, free_cpus, free_gpus, mean_fit / (all_work / count) if all_work else 0.0)
            if best < 0:
                return
            if not place(cluster, best, unit, node):
                break
    cluster.now.refused = True


@inner_allocating
def _best_job(
    cluster: NodeCluster, heaps: list[list[Entry]], free_cpus: int, free_gpus: int, work_weight: float
) -> int:
    best, best_score, unit = -1, -np.inf, _unit(cluster)
    for heap in heaps:
        while heap and cluster.jobs[heap[0][1]].workers == cluster.rules.max_tasks:
            heapq.heappop(heap)
        if heap:
            index = heap[0][1]
            cpus, gpus = demand(cluster.jobs[index], unit)
            score = free_cpus * cpus + free_gpus * gpus + work_weight * ((cpus + gpus) * remaining(cluster.jobs[index]))
            if (score, -index) > (best_score, -best):
                best, best_score = index, score
    return best


@compiled
def optimus(cluster: NodeCluster, rng: np.random.Generator) -> None:
    """Always grants the single task that shortens a job the most, until none would."""
    heap, kinds = empty_heap(), np.zeros(len(cluster.jobs), np.int64)
    for index in cluster.present[: cluster.now.present]:
        gain, kinds[index] = _best_task(cluster, index, rng)
        heapq.heappush(heap, (-gain, index))
    while heap:
        loss, index = heapq.heappop(heap)
        if loss >= 0:
            return
        if below_cap(cluster.rules, cluster.jobs[index], kinds[index]):
            if not request(cluster, index, kinds[index]):
                return
            gain, kinds[index] = _best_task(cluster, index, rng)
            heapq.heappush(heap, (-gain, index))


@inner
def _best_task(cluster: NodeCluster, index: int, rng: np.random.Generator) -> tuple[float, int]:
    """The slots that the job's best next task would save, and the kind of that task."""
    job = cluster.jobs[index]
    workers, ps = job.workers, job.ps
    if workers == 0:
        return _ESSENTIAL, WORKER
    if cluster.rules.ps_worker and ps == 0:
        return _ESSENTIAL, PS
    left = job.epochs - job.progress
    if cluster.rules.corrected:
        # With a negative number of epochs left, an overrunning job would bid for whatever slows it down.
        left = max(left, 1.0)
    cluster.hosts[index, WORKER, workers] = cluster.hosts[index, PS, ps] = least_used_node(cluster)
    slots = left / epochs_per_slot(cluster, index, workers, ps, rng)
    worker_gain = slots - left / epochs_per_slot(cluster, index, workers + 1, ps, rng)
    if cluster.rules.ps_worker:
        ps_gain = slots - left / epochs_per_slot(cluster, index, workers, ps + 1, rng)
        if ps_gain >= worker_gain:
            return ps_gain, PS
    return worker_gain, WORKER


BASELINES: dict[str, Callable[[NodeCluster, np.random.Generator], None]] = {
    "DRF": drf,
    "FIFO": functools.partial(fill_in_order, by_progress=False),
    "SRTF": functools.partial(fill_in_order, by_progress=True),
    "Tetris": tetris,
    "Optimus": optimus,
}
