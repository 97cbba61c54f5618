"""The hand-written schedulers. Each hands out the tasks of one open slot.

`BASELINES` are the original's five. `PLANNERS` are two stronger ones that know every job's speeds and length. They plan
all jobs' task counts for the pooled nodes, and `_place_plan` then finds the nodes.
"""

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
from tfdist.dl2.simulator.models import MODELS, TASK_CPUS
from tfdist.jit import compiled, inner, inner_allocating
from tfdist.jobs.simulation import Entry, allocate, empty_heap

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


_USES_GPUS = np.array([model.worker_gpus > 0 for model in MODELS])
_WORKER_GPUS = max(model.worker_gpus for model in MODELS)
_EPOCH_SIZES = np.array([model.epoch_size for model in MODELS])
# This power did best on the small preset's traces of seed 1, with 8 to 96 nodes.
_WORK_POWER = 0.15


class Planner:
    """A `Scheduler` for one trace's cluster, which chooses among all the allocations that a job can have there.

    Attributes:
        shapes: [shape, WORKER or PS] every pair of task counts, fewest tasks first. Shape 0 is no task.
        speeds: [model, shape] steps per second.
        max_tasks: What the cluster's CPUs hold.
        max_gpu_workers: What its GPUs hold.
    """

    def __init__(self, cluster: NodeCluster) -> None:
        rules, counts = cluster.rules, range(1, cluster.rules.max_tasks + 1)
        pairs = [(workers, ps) for workers in counts for ps in (counts if rules.ps_worker else [0])]
        self.shapes = np.array([(0, 0), *sorted(pairs, key=sum)])
        self.max_tasks = len(cluster.used) * (rules.node_size // TASK_CPUS)
        self.max_gpu_workers = len(cluster.used) * (rules.node_size // _WORKER_GPUS)
        workers, ps = self.shapes.T
        if rules.by_placement:
            self.speeds = _speeds_when_spread(cluster, self.shapes, np.random.default_rng(0))
        else:
            self.speeds = np.nan_to_num(cluster.speeds[:, ps if rules.ps_worker else workers, workers])

    def __call__(self, cluster: NodeCluster, rng: np.random.Generator) -> None:
        present = cluster.present[: cluster.now["present"]]
        models = cluster.jobs["model"][present]
        # A job that has overrun its announced length may end at any moment.
        epochs = np.maximum(cluster.jobs["epochs"][present] - cluster.jobs["progress"][present], 1e-6)
        plan = self.plan(models, epochs * _EPOCH_SIZES[models])
        _place_plan(cluster, present[plan > 0], self.shapes[plan[plan > 0]])

    def plan(self, models: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Each job's shape, given the training steps that it has left."""
        raise NotImplementedError


class TrueSRTF(Planner):
    """The job that could end soonest comes first, and gets the fastest shape that still fits."""

    def plan(self, models: np.ndarray, steps: np.ndarray) -> np.ndarray:
        order = np.argsort(steps / self.speeds.max(axis=1)[models], kind="stable")
        tasks, gpu_workers = self.shapes.sum(axis=1), np.outer(_USES_GPUS, self.shapes[:, WORKER])
        plan = self.speeds.argmax(axis=1)[models]
        fits = np.cumsum(tasks[plan[order]]) <= self.max_tasks
        fits &= np.cumsum(gpu_workers[models, plan][order]) <= self.max_gpu_workers
        rest = order[~fits]
        plan[rest] = 0
        free_tasks = self.max_tasks - tasks[plan].sum()
        free_gpu_workers = self.max_gpu_workers - gpu_workers[models, plan].sum()
        while len(rest) and free_tasks >= tasks[1]:
            job, model = rest[0], models[rest[0]]
            plan[job] = np.argmax(
                self.speeds[model] * ((tasks <= free_tasks) & (gpu_workers[model] <= free_gpu_workers))
            )
            free_tasks -= tasks[plan[job]]
            free_gpu_workers -= gpu_workers[model, plan[job]]
            rest = rest[1:] if free_gpu_workers else rest[1:][~_USES_GPUS[models[rest[1:]]]]
        return plan


class SpeedAware(Planner):
    """Gives tasks to the jobs where they add most to speed / work^0.15, as the general cluster's `elastic_known` does.

    The cost of a shape is its number of tasks. If GPUs run out first, workers on GPUs cost more until the plan fits.
    """

    def __init__(self, cluster: NodeCluster) -> None:
        super().__init__(cluster)
        # At the highest price, every plan that fits the CPUs also fits the GPUs.
        self._menus = [self._menu(price) for price in np.linspace(1, self.max_tasks / max(self.max_gpu_workers, 1), 5)]

    def _menu(self, gpu_price: float) -> tuple[np.ndarray, np.ndarray]:
        """[model, cost] the fastest shape of that cost, and its speed."""
        gpu_costs = np.ceil(np.outer(_USES_GPUS, self.shapes[:, WORKER]) * gpu_price).astype(np.int64)
        costs = np.maximum(self.shapes.sum(axis=1), gpu_costs)
        shapes = np.zeros((len(MODELS), costs.max() + 1), np.int64)
        for model, speeds in enumerate(self.speeds):
            for shape, cost in enumerate(costs[model]):
                if speeds[shape] > speeds[shapes[model, cost]]:
                    shapes[model, cost] = shape
        return shapes, np.take_along_axis(self.speeds, shapes, axis=1)

    def plan(self, models: np.ndarray, steps: np.ndarray) -> np.ndarray:
        plan = np.zeros(len(models), np.int64)
        for shapes, speeds in self._menus:
            unit_speeds = (speeds[:, 1:] / np.arange(1, speeds.shape[1])).max(axis=1)[models]
            work = steps / unit_speeds
            # No more jobs can run than the cluster has tasks.
            jobs = np.argsort(work, kind="stable")[: self.max_tasks]
            values = speeds[models[jobs]] / unit_speeds[jobs, None] / work[jobs, None] ** _WORK_POWER
            plan[:] = 0
            plan[jobs] = shapes[models[jobs], allocate(values, self.max_tasks)]
            if self.shapes[plan, WORKER] @ _USES_GPUS[models] <= self.max_gpu_workers:
                break
        return plan


@compiled
def _speeds_when_spread(cluster: NodeCluster, shapes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """[model, shape] steps per second under the placement model, if each task had a node to itself."""
    speeds = np.zeros((len(_EPOCH_SIZES), len(shapes)))
    for index, job in enumerate(cluster.jobs):
        if speeds[job.model, 1] == 0:
            for task in range(cluster.rules.max_tasks):
                cluster.hosts[index, WORKER, task], cluster.hosts[index, PS, task] = 2 * task, 2 * task + 1
            for shape in range(len(shapes)):
                epochs = epochs_per_slot(cluster, index, shapes[shape, WORKER], shapes[shape, PS], rng)
                speeds[job.model, shape] = epochs * _EPOCH_SIZES[job.model] / cluster.rules.slot_seconds
    return speeds


@compiled
def _place_plan(cluster: NodeCluster, jobs: np.ndarray, shapes: np.ndarray) -> None:
    """Workers that need GPUs go first. Each task takes the least used node, or else the first with room."""
    for on_gpus in (True, False):
        node = 0
        for row, index in enumerate(jobs):
            for kind in range(2):
                if on_gpus == (kind == WORKER and cluster.jobs[index].worker_gpus > 0):
                    for _ in range(shapes[row, kind]):
                        if not place(cluster, index, kind, least_used_node(cluster)):
                            while node < len(cluster.used) and not place(cluster, index, kind, node):
                                node += 1


PLANNERS = {"TrueSRTF": TrueSRTF, "SpeedAware": SpeedAware}
