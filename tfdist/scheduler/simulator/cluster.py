"""The general cluster's state and its rules.

Between calls of `step`, a cluster stands at the start of a round that has active jobs, unless it is `over`.
"""

from typing import NamedTuple

import numpy as np

from tfdist.jit import Record, compiled, inner, inner_allocating
from tfdist.scheduler.config import MAX_ROUNDS, WorkloadSettings
from tfdist.scheduler.workloads.workload import Workload

NO_TABLE = -1
# A scheduler that draws its decisions may waste a few rounds by chance, but not this many in a row.
MAX_STALLED_ROUNDS = 10_000
_TIMELINE_BINS = 512

JOB = np.dtype(
    [
        ("submit_time", "f8"),
        ("requested", "i8"),
        ("table", "i8"),  # A row of `GpuCluster.rates`, or NO_TABLE.
        ("smallest", "i8"),  # This and the next two are counts that the job can run on.
        ("fastest", "i8"),
        ("largest", "i8"),
        ("unit_rate", "f8"),  # Its rate on one GPU, or else its rate per GPU at its smallest count.
        ("length", "f8"),
        ("left", "f8"),
        ("held", "i8"),  # GPUs in the latest round.
        ("pause", "f8"),  # Seconds of its restart that are still to come.
        ("starts", "i8"),
        ("service", "f8"),  # GPU-seconds held.
        ("start_time", "f8"),
        ("end_time", "f8"),
        ("finished", "?"),
    ],
    align=True,
)
_NOW = np.dtype(
    [
        ("round", "i8"),
        ("admitted", "i8"),  # This and `finished` count the jobs of all rounds so far.
        ("finished", "i8"),
        ("stalled", "i8"),  # Rounds in a row in which no job advanced.
        ("first_round", "i8"),
        ("bin_rounds", "i8"),  # Rounds in one bin of the timeline.
    ],
    align=True,
)


class RoundRules(NamedTuple):
    """The settings that compiled code needs."""

    capacity: int
    round_seconds: float
    restart_seconds: float


class GpuCluster(NamedTuple):
    """One workload on one cluster. A job is known by its position in the workload.

    Attributes:
        rules: What never changes.
        now: The counters, a `_NOW`.
        jobs: Every job's state, as `JOB`s.
        queue: Its first entries are the `active_jobs`.
        rates: [table, count] iterations a second, or 0 for a count that is not in the table.
        timeline: [bin, 0 or 1] waiting jobs and held GPUs, summed over the bin's rounds.
    """

    rules: RoundRules
    now: Record
    jobs: np.ndarray
    queue: np.ndarray
    rates: np.ndarray
    timeline: np.ndarray


def new_cluster(settings: WorkloadSettings, workload: Workload) -> GpuCluster:
    """A cluster at the first round that has a job. Every job's request must fit, and be in its table if it has one."""
    names = sorted(workload.throughputs.keys() & set(workload.models))
    width = 1 + min(settings.capacity, max((max(workload.throughputs[name]) for name in names), default=0))
    rates = np.zeros((len(names), width))
    for row, name in zip(rates, names, strict=True):
        row[:] = [workload.throughputs[name].get(count, 0.0) for count in range(width)]

    jobs = np.zeros(len(workload), JOB)
    jobs["submit_time"] = workload.submit_times
    jobs["length"] = jobs["left"] = workload.lengths
    jobs["requested"] = jobs["smallest"] = jobs["fastest"] = jobs["largest"] = workload.gpus
    jobs["unit_rate"] = 1 / workload.gpus
    positions = {name: position for position, name in enumerate(names)}
    jobs["table"] = [positions.get(model, NO_TABLE) for model in workload.models]
    elastic = jobs["table"] != NO_TABLE
    tables = jobs["table"][elastic]
    smallest = (rates > 0).argmax(axis=1)[tables]
    jobs["smallest"][elastic] = smallest
    jobs["fastest"][elastic] = rates.argmax(axis=1)[tables]
    jobs["largest"][elastic] = width - 1 - (rates[:, ::-1] > 0).argmax(axis=1)[tables]
    jobs["unit_rate"][elastic] = rates[tables, smallest] / smallest
    return start_cluster(settings, jobs, rates)


def start_cluster(settings: WorkloadSettings, jobs: np.ndarray, rates: np.ndarray) -> GpuCluster:
    """A cluster at its first round, from a copy of the `jobs` and `rates` of one that has not run yet."""
    rules = RoundRules(settings.capacity, float(settings.round_seconds), float(settings.restart_seconds))
    now = np.zeros(1, _NOW)[0]
    cluster = GpuCluster(rules, now, jobs.copy(), np.arange(len(jobs)), rates, np.zeros((_TIMELINE_BINS, 2)))
    _open_first_round(cluster)
    return cluster


@inner_allocating
def active_jobs(cluster: GpuCluster) -> np.ndarray:
    """The submitted, unfinished jobs, in job order."""
    return cluster.queue[: cluster.now["admitted"] - cluster.now["finished"]]


@inner
def done(cluster: GpuCluster) -> bool:
    """Whether every job has finished."""
    return cluster.now["finished"] == len(cluster.jobs)


@inner
def stalled(cluster: GpuCluster) -> bool:
    """Whether no job has advanced for far longer than a restart takes."""
    return cluster.now["stalled"] >= MAX_STALLED_ROUNDS + cluster.rules.restart_seconds / cluster.rules.round_seconds


@inner
def over(cluster: GpuCluster) -> bool:
    """Whether no round follows: the workload is done, or never will be."""
    return done(cluster) or stalled(cluster) or cluster.now["round"] - cluster.now["first_round"] >= MAX_ROUNDS


@inner
def rate(cluster: GpuCluster, job: Record, count: int) -> float:
    """r(count): the job's iterations a second, or 0 if it cannot run on that many GPUs."""
    if count < job["smallest"] or count > job["largest"]:
        return 0.0
    return 1.0 if job["table"] == NO_TABLE else cluster.rates[job["table"], count]


@inner_allocating
def count_table(cluster: GpuCluster, fill: float) -> np.ndarray:
    """An array with a row for each active job, and a column for each count from 0 to the largest of any of them."""
    active, largest = active_jobs(cluster), 0
    for index in active:
        largest = max(largest, cluster.jobs[index]["largest"])
    return np.full((len(active), largest + 1), fill)


@compiled
def rate_table(cluster: GpuCluster) -> np.ndarray:
    """[active job, count] the `rate`."""
    rates = count_table(cluster, 0.0)
    for row, index in enumerate(active_jobs(cluster)):
        job = cluster.jobs[index]
        for count in range(job.smallest, job.largest + 1):
            rates[row, count] = rate(cluster, job, count)
    return rates


@compiled
def step(cluster: GpuCluster, counts: np.ndarray) -> float:
    """Runs one round in which the active jobs hold `counts` GPUs, and opens the next round that has a job.

    The counts are not checked: each is 0 or has a `rate`, and together they fit.

    Returns:
        The seconds that the round added to the jobs' completion times, in all.
    """
    now, active = cluster.now, active_jobs(cluster)
    start = now.round * cluster.rules.round_seconds
    kept = waiting = gpus = 0
    seconds, advanced = 0.0, False
    for row, index in enumerate(active):
        job, count = cluster.jobs[index], counts[row]
        if count == 0:
            job.held = 0
            waiting += 1
        else:
            advanced |= run_job(cluster, job, count)
            gpus += count
        if job.finished:
            seconds += job.end_time - start
        else:
            seconds += cluster.rules.round_seconds
            cluster.queue[kept] = index
            kept += 1
    now.stalled = 0 if advanced else now.stalled + 1
    admitted = now.admitted
    close_round(cluster, waiting, gpus)
    for index in range(admitted, now.admitted):
        cluster.queue[kept + index - admitted] = index
    return seconds


@compiled
def step_to_event(cluster: GpuCluster, counts: np.ndarray) -> None:
    """Repeats `step` until a job arrives or ends."""
    events = cluster.now.admitted + cluster.now.finished
    while cluster.now.admitted + cluster.now.finished == events and not over(cluster):
        step(cluster, counts)


@inner
def run_job(cluster: GpuCluster, job: Record, count: int) -> bool:
    """Runs a job on one or more GPUs for this round, and says whether it got past its restart."""
    rules = cluster.rules
    start = cluster.now.round * rules.round_seconds
    if count != job.held:
        if job.starts == 0:
            job.start_time = start
        job.starts += 1
        job.held = count
        job.pause = rules.restart_seconds
    pause = min(job.pause, rules.round_seconds)
    job.pause -= pause
    speed, seconds = rate(cluster, job, count), rules.round_seconds
    if job.left <= speed * (seconds - pause):
        seconds = pause + job.left / speed
        job.left = 0.0
        job.end_time = start + seconds
        job.finished = True
        cluster.now.finished += 1
    else:
        job.left -= speed * (seconds - pause)
    job.service += count * seconds
    return pause < rules.round_seconds


@inner
def close_round(cluster: GpuCluster, waiting: int, gpus: int) -> None:
    """Notes the round in the timeline, and opens the next one that has a job."""
    now, timeline = cluster.now, cluster.timeline
    while now.round - now.first_round >= now.bin_rounds * len(timeline):
        for source in range(1, len(timeline)):
            for column in range(2):
                timeline[source // 2, column] += timeline[source, column]
                timeline[source, column] = 0
        now.bin_rounds *= 2
    position = (now.round - now.first_round) // now.bin_rounds
    timeline[position, 0] += waiting
    timeline[position, 1] += gpus
    now.round += 1
    _admit(cluster)


@compiled
def _open_first_round(cluster: GpuCluster) -> None:
    _admit(cluster)
    cluster.now.first_round = cluster.now.round
    cluster.now.bin_rounds = 1


@inner
def _admit(cluster: GpuCluster) -> None:
    """Counts the jobs that have been submitted by now. An empty cluster first skips ahead to its next job."""
    now, jobs, seconds = cluster.now, cluster.jobs, cluster.rules.round_seconds
    if now.finished == now.admitted < len(jobs):
        now.round = max(now.round, int(jobs[now.admitted].submit_time / seconds))
        if now.round * seconds < jobs[now.admitted].submit_time:
            now.round += 1
    while now.admitted < len(jobs) and jobs[now.admitted].submit_time <= now.round * seconds:
        now.admitted += 1
