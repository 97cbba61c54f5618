"""The cluster's state and its rules: where a task goes, how fast a job runs, and when it ends.

A slot is `open_slot`, any number of `request`s, and `close_slot`.
"""

from typing import NamedTuple

import numpy as np

from tfdist.dl2.simulator.models import MODELS, TASK_CPUS
from tfdist.dl2.simulator.settings import SimulatorSettings
from tfdist.dl2.simulator.traces import Trace
from tfdist.jit import Record, compiled, inner

# What can be requested. A bundle is a worker and a ps task on one node.
WORKER, PS, BUNDLE = range(3)
CPU, GPU = range(2)

_JOB = np.dtype(
    [
        ("model", "i8"),
        ("arrival", "i8"),
        ("seniority", "i8"),  # Its position when jobs are sorted by arrival, and then by id.
        ("worker_gpus", "i8"),
        ("epochs", "f8"),
        ("real_epochs", "f8"),
        ("progress", "f8"),
        ("workers", "i8"),
        ("ps", "i8"),
        ("pace", "f8"),  # The epochs that a whole slot at its latest allocation gives.
        ("gain", "f8"),  # The epochs that it ran in the latest slot.
        ("finished", "?"),
        ("end", "f8"),
    ],
    align=True,
)
SLOT = np.dtype(
    [
        ("slot", "i8"),
        ("admitted", "i8"),  # This and `finished` count the jobs of all slots so far.
        ("finished", "i8"),
        ("present", "i8"),  # Jobs that were unfinished when the slot opened.
        ("running", "i8"),
        ("grants", "i8"),
        ("refused", "?"),
        ("cpus", "i8"),
        ("gpus", "i8"),
        ("reward", "f8"),
        ("stalled", "i8"),  # Slots in a row in which jobs waited and none advanced.
    ],
    align=True,
)
_MODEL_CONSTANTS = np.array([model[3:] for model in MODELS])
_NODE_BITS = 32


class SlotRules(NamedTuple):
    """The settings that compiled code needs."""

    node_size: int
    max_tasks: int
    ps_worker: bool
    slot_seconds: float
    by_placement: bool
    speed_error: float
    fine_grain: bool
    count_reward: bool
    corrected: bool


class NodeCluster(NamedTuple):
    """One trace on one cluster. A job is known by its position in the trace.

    Attributes:
        rules: What never changes.
        now: The counters of the current slot, a `SLOT`.
        jobs: Every job's state.
        by_arrival: The jobs in order of seniority.
        present: Its first `now.present` entries are this slot's jobs, in order of id.
        used: [node, CPU or GPU] units in use.
        tournament: A binary tree that finds the least used node. Its second half holds each node's load and index,
            packed into one number, and entry i is the smaller of entries 2i and 2i + 1.
        hosts: [job, WORKER or PS, i] the node of a job's i-th task.
        grants: The (job, kind) of this slot's first `now.grants` grants.
        speeds: A `speed_table`.
    """

    rules: SlotRules
    now: Record
    jobs: np.ndarray
    by_arrival: np.ndarray
    present: np.ndarray
    used: np.ndarray
    tournament: np.ndarray
    hosts: np.ndarray
    grants: np.ndarray
    speeds: np.ndarray


def new_cluster(settings: SimulatorSettings, trace: Trace) -> NodeCluster:
    """An empty cluster, before slot 0."""
    jobs = np.zeros(len(trace), _JOB)
    _, jobs["model"], jobs["arrival"], jobs["epochs"], jobs["real_epochs"] = zip(*trace, strict=True)
    jobs["worker_gpus"] = [MODELS[job.model].worker_gpus for job in trace]
    by_arrival = np.argsort(jobs["arrival"], kind="stable")
    jobs["seniority"][by_arrival] = np.arange(len(trace))
    now = np.zeros(1, SLOT)[0]
    now["slot"] = -1
    nodes = settings.cluster_num_nodes
    most_tasks = min(nodes * settings.num_resr_slots // TASK_CPUS, len(trace) * 2 * settings.max_num_workers)
    rules = SlotRules(
        node_size=settings.num_resr_slots,
        max_tasks=settings.max_num_workers,
        ps_worker=settings.ps_worker,
        slot_seconds=float(settings.ts_duration),
        by_placement=not settings.real_speed_trace,
        speed_error=float(settings.train_speed_error),
        fine_grain=settings.fine_grain_jct,
        count_reward=settings.num_uncompleted_job_reward,
        corrected=settings.corrected,
    )
    return NodeCluster(
        rules=rules,
        now=now,
        jobs=jobs,
        by_arrival=by_arrival,
        present=np.zeros(len(trace), np.int64),
        used=np.zeros((nodes, 2), np.int64),
        tournament=np.zeros(2 * nodes, np.int64),
        hosts=np.zeros((len(trace), 2, settings.max_num_workers + 1), np.int32),
        grants=np.zeros((most_tasks, 2), np.int64),
        speeds=settings.speed_table(),
    )


@compiled
def open_slot(cluster: NodeCluster) -> None:
    """Starts the next slot: finished jobs leave, new ones arrive, and every task is taken back."""
    now, jobs, present = cluster.now, cluster.jobs, cluster.present
    now.slot += 1
    count = 0
    for index in present[: now.present]:
        if not jobs[index].finished:
            jobs[index].workers = jobs[index].ps = 0
            present[count] = index
            count += 1
    while now.admitted < len(jobs) and jobs[cluster.by_arrival[now.admitted]].arrival <= now.slot:
        index = cluster.by_arrival[now.admitted]
        place = count
        while place > 0 and present[place - 1] > index:
            present[place] = present[place - 1]
            place -= 1
        present[place] = index
        count += 1
        now.admitted += 1
    if now.grants or now.slot == 0:
        _empty_nodes(cluster.used, cluster.tournament)
    now.present = count
    now.grants = now.cpus = now.gpus = 0
    now.refused = False


@inner
def _empty_nodes(used: np.ndarray, tournament: np.ndarray) -> None:
    nodes = len(used)
    for node in range(nodes):
        used[node, CPU] = used[node, GPU] = 0
        tournament[nodes + node] = node
    for entry in range(nodes - 1, 0, -1):
        tournament[entry] = min(tournament[2 * entry], tournament[2 * entry + 1])


@inner
def least_used_node(cluster: NodeCluster) -> int:
    """The node with the fewest CPUs and GPUs in use, and of those the first."""
    return cluster.tournament[1] & (2**_NODE_BITS - 1)


@inner
def demand(job: Record, kind: int) -> tuple[int, int]:
    """The CPUs and GPUs that a request takes."""
    return TASK_CPUS * (2 if kind == BUNDLE else 1), 0 if kind == PS else job.worker_gpus


@inner
def below_cap(rules: SlotRules, job: Record, kind: int) -> bool:
    """Whether the job may have one more of this kind."""
    return (kind == PS or job.workers < rules.max_tasks) and (kind == WORKER or job.ps < rules.max_tasks)


@inner
def request(cluster: NodeCluster, index: int, kind: int) -> bool:
    """Asks for a task on the least used node. As in the original, no other node is tried if it does not fit there."""
    granted = place(cluster, index, kind, least_used_node(cluster))
    cluster.now.refused |= not granted
    return granted


@inner
def place(cluster: NodeCluster, index: int, kind: int, node: int) -> bool:
    """Puts a job's new task or bundle on a node. If it does not fit, changes nothing and returns False."""
    now, used, tournament, job = cluster.now, cluster.used, cluster.tournament, cluster.jobs[index]
    cpus, gpus = demand(job, kind)
    if max(used[node, CPU] + cpus, used[node, GPU] + gpus) > cluster.rules.node_size:
        return False
    if not below_cap(cluster.rules, job, kind):
        return False
    used[node, CPU] += cpus
    used[node, GPU] += gpus
    now.cpus += cpus
    now.gpus += gpus
    entry = len(used) + node
    tournament[entry] += (cpus + gpus) << _NODE_BITS
    while entry > 1:
        entry //= 2
        tournament[entry] = min(tournament[2 * entry], tournament[2 * entry + 1])
    if kind != PS:
        cluster.hosts[index, WORKER, job.workers] = node
        job.workers += 1
    if kind != WORKER:
        cluster.hosts[index, PS, job.ps] = node
        job.ps += 1
    cluster.grants[now.grants, 0] = index
    cluster.grants[now.grants, 1] = kind
    now.grants += 1
    return True


@inner
def dominant_share(cluster: NodeCluster, job: Record) -> float:
    """The larger of the job's shares of the cluster's CPUs and of its GPUs."""
    held = max(TASK_CPUS * (job.workers + job.ps), job.worker_gpus * job.workers)
    return held / (len(cluster.used) * cluster.rules.node_size)


@inner
def remaining(job: Record) -> float:
    """The fraction of its announced length that a job has left. It is negative once the job overruns."""
    return 1 - job.progress / job.epochs


@inner
def epochs_per_slot(cluster: NodeCluster, index: int, workers: int, ps: int, rng: np.random.Generator) -> float:
    """How far a job gets in one slot with its first `workers` workers and `ps` ps tasks."""
    rules, model = cluster.rules, cluster.jobs[index].model
    if workers == 0 or (rules.ps_worker and ps == 0):
        return 0.0
    if rules.by_placement:
        worker_hosts, ps_hosts = cluster.hosts[index, WORKER, :workers], cluster.hosts[index, PS, :ps]
        speed = _speed_with_ps(model, worker_hosts, ps_hosts) if ps else _speed_without_ps(model, worker_hosts)
    elif rules.ps_worker:
        speed = (1 + rules.speed_error * (2 * rng.random() - 1)) * cluster.speeds[model, ps, workers]
    else:
        speed = cluster.speeds[model, workers, workers]
    return speed * rules.slot_seconds / _MODEL_CONSTANTS[model, 0]


@inner
def _count(hosts: np.ndarray, node: int) -> int:
    count = 0
    for host in hosts:
        count += host == node
    return count


@inner
def _fewest(hosts: np.ndarray, nodes: np.ndarray) -> int:
    """The least number of `hosts` entries that name any one of `nodes`."""
    fewest = len(hosts)
    for node in nodes:
        fewest = min(fewest, _count(hosts, node))
    return fewest


@inner
def _speed_with_ps(model: int, worker_hosts: np.ndarray, ps_hosts: np.ndarray) -> float:
    """Steps per second when every worker waits for the one with the least bandwidth to the ps tasks."""
    _, compute, megabytes, inter, intra = _MODEL_CONSTANTS[model]
    workers, ps = len(worker_hosts), len(ps_hosts)
    remote_workers = workers - _fewest(worker_hosts, ps_hosts)
    bandwidth = np.inf
    for node in worker_hosts:
        local_ps = _count(ps_hosts, node)
        inside = intra / max(local_ps, _count(worker_hosts, node))
        outside = inter if local_ps == ps else inter / max(ps - local_ps, remote_workers)
        bandwidth = min(bandwidth, inside, outside)
    return workers / (compute + 2 * (megabytes / ps) / bandwidth)


@inner
def _speed_without_ps(model: int, hosts: np.ndarray) -> float:
    """Steps per second when workers exchange weights among themselves. Beyond eight, more workers are slower."""
    _, compute, megabytes, inter, intra = _MODEL_CONSTANTS[model]
    workers, together = len(hosts), _fewest(hosts, hosts)
    # The floor division is the original's: any spread over nodes sends all the weights between them.
    transfer = max(2 * (1 - together // workers) * megabytes / inter, 2 * (together / workers) * megabytes / intra)
    return (workers if workers <= 8 else max(12 - workers / 2, 1)) / (compute + transfer)


@compiled
def close_slot(cluster: NodeCluster, rng: np.random.Generator) -> None:
    """Runs every job for one slot with the tasks that it holds."""
    now = cluster.now
    finished_before = now.finished
    now.running = 0
    now.reward = 0.0
    for index in cluster.present[: now.present]:
        job = cluster.jobs[index]
        now.running += job.workers + job.ps > 0
        job.pace = job.gain = epochs_per_slot(cluster, index, job.workers, job.ps, rng)
        if job.progress + job.pace >= job.real_epochs:
            job.gain = job.real_epochs - job.progress
            job.end = now.slot - 1 + job.gain / job.pace if cluster.rules.fine_grain else now.slot
            job.finished = True
            now.finished += 1
        job.progress += job.gain
        now.reward += job.gain / job.epochs
    advanced = now.reward > 1e-12 or now.finished > finished_before
    now.stalled = 0 if advanced or now.present == 0 else now.stalled + 1
    if cluster.rules.count_reward:
        now.reward = now.admitted - now.finished
