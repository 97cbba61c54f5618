"""Running a workload from its first round to its last, and the figures that come out. Times are in seconds."""

from collections.abc import Callable, Sequence

import numpy as np

from tfdist.errors import UserError
from tfdist.jobs.simulation import SchedulerError, SchedulerResult, mean_contention, tail_and_fairness
from tfdist.scheduler.config import LEARNED, MAX_ROUNDS, RIGID, WorkloadSettings
from tfdist.scheduler.simulator.cluster import (
    MAX_STALLED_ROUNDS,
    NO_TABLE,
    GpuCluster,
    done,
    new_cluster,
    over,
    stalled,
    step,
    step_to_event,
)
from tfdist.scheduler.simulator.heuristics import SCHEDULERS, run_rigid
from tfdist.scheduler.workloads.workload import Workload


def result_of(cluster: GpuCluster, workload: Workload) -> SchedulerResult:
    """The figures of a cluster that is done."""
    rules, now, jobs = cluster.rules, cluster.now, cluster.jobs
    submit_times, end_times = jobs["submit_time"].copy(), jobs["end_time"].copy()
    jcts = end_times - submit_times
    shares = rules.capacity / mean_contention(submit_times, end_times)
    per_job = {
        "id": workload.ids,
        "model": workload.models,
        "gpus": workload.gpus,
        "submit_time": submit_times,
        "start_time": jobs["start_time"].copy(),
        "end_time": end_times,
        "jct": jcts,
        "queueing_delay": jobs["start_time"] - submit_times,
        "restarts": jobs["starts"] - 1,
        "gpu_hours": jobs["service"] / 3600,
        "slowdown": jcts / requested_seconds(cluster),
        "rho": jcts / (rules.restart_seconds + jobs["length"] / _best_rates(cluster, shares)),
    }
    edges = np.append(np.arange(now["first_round"], now["round"], now["bin_rounds"]), now["round"])
    waiting, gpus = cluster.timeline[: len(edges) - 1].T / np.diff(edges)
    return SchedulerResult(
        workload.name, per_job, edges * rules.round_seconds, waiting, {"GPUs": gpus / rules.capacity}
    )


def summarise(results: Sequence[SchedulerResult]) -> dict[str, float]:
    """The metrics of `dl2_compare`. All but the tail and the largest rho are means of the workloads' figures."""

    def mean(name: str) -> float:
        return float(np.mean([result.jobs[name].mean() for result in results]))

    spans = [result.jobs["end_time"].max() - result.jobs["submit_time"].min() for result in results]
    return {
        "mean_jct": mean("jct"),
        "mean_queueing_delay": mean("queueing_delay"),
        "makespan": float(np.mean(spans)),
        "restarts_per_job": mean("restarts"),
        "gpu_hours": float(np.mean([result.jobs["gpu_hours"].sum() for result in results])),
        "mean_slowdown": mean("slowdown"),
        **tail_and_fairness(results),
    }


def requested_seconds(cluster: GpuCluster) -> np.ndarray:
    """How long each job computes on the GPUs that it requests."""
    jobs, seconds = cluster.jobs, cluster.jobs["length"].copy()
    elastic = jobs["table"] != NO_TABLE
    seconds[elastic] /= cluster.rates[jobs["table"][elastic], jobs["requested"][elastic]]
    return seconds


def jcts_alone(cluster: GpuCluster) -> np.ndarray:
    """Each job's JCT on an otherwise empty cluster, at its fastest count. No scheduler does better."""
    rules, jobs = cluster.rules, cluster.jobs
    fastest = _best_rates(cluster, np.full(len(jobs), rules.capacity))
    return -jobs["submit_time"] % rules.round_seconds + rules.restart_seconds + jobs["length"] / fastest


def _best_rates(cluster: GpuCluster, shares: np.ndarray) -> np.ndarray:
    """Each job's best rate on its share of GPUs. With less than its smallest count, it runs for part of the time."""
    jobs = cluster.jobs
    # A share that is whole but for rounding counts as whole.
    counts = np.minimum(np.floor(shares + 1e-9), jobs["largest"]).astype(np.int64)
    best, elastic = np.ones(len(jobs)), jobs["table"] != NO_TABLE
    best[elastic] = np.maximum.accumulate(cluster.rates, axis=1)[jobs["table"][elastic], counts[elastic]]
    return np.where(counts < jobs["smallest"], jobs["unit_rate"] * shares, best)


# A rigid scheduler takes time in proportion to the rounds in which each job runs, summed over the jobs.
MAX_JOB_ROUNDS = 5_000_000_000
# For any other scheduler, the rounds in which a job waits count too.
MAX_ACTIVE_JOB_ROUNDS = 200_000_000
# Those others also keep a table with a column for each count of GPUs, which limits a job's request.
MAX_REQUEST_BY_ROUNDS = 4096

# From a cluster to the counts of its active jobs, as int64.
Scheduler = Callable[[GpuCluster], np.ndarray]


def simulate(
    settings: WorkloadSettings, workload: Workload, name: str, scheduler: Scheduler | None = None
) -> SchedulerResult:
    """Plays a workload under `scheduler`, or else under the hand-written scheduler called `name`.

    The one called `LEARNED` is asked only when a job has arrived or ended.

    Raises:
        SchedulerError: The jobs stop advancing, or the limit on rounds is reached.
    """
    cluster = new_cluster(settings, workload)
    _check_size(cluster, workload)
    if scheduler is None and name in RIGID:
        run_rigid(cluster, name)
    else:
        scheduler = scheduler or SCHEDULERS[name]
        advance = step_to_event if name == LEARNED else step
        while not over(cluster):
            advance(cluster, scheduler(cluster))
    if not done(cluster):
        job = f"job {workload.ids[int(cluster.jobs['finished'].argmin())]} of {workload.name}"
        if stalled(cluster):
            raise SchedulerError(
                f"{name} never finishes {job}: for {MAX_STALLED_ROUNDS:,} rounds, every job has waited or restarted."
            )
        raise SchedulerError(f"{name} has not finished {job} after {MAX_ROUNDS:,} rounds, which is the limit.")
    return result_of(cluster, workload)


def too_slow_by_rounds(settings: WorkloadSettings, workloads: Sequence[Workload]) -> str | None:
    """Why a scheduler that looks at every active job in every round should not be tried, judging by `srtf`'s queue."""
    if (largest := max(workload.gpus.max() for workload in workloads)) > MAX_REQUEST_BY_ROUNDS:
        return (
            f"a job requests {largest:,} GPUs, and only the rigid schedulers take more than {MAX_REQUEST_BY_ROUNDS:,}."
        )
    seconds = sum(simulate(settings, workload, "srtf").jobs["jct"].sum() for workload in workloads)
    if (rounds := seconds / settings.round_seconds) > MAX_ACTIVE_JOB_ROUNDS:
        return (
            f"jobs are active for about {rounds:.2g} rounds in all, and only the rigid schedulers take more than "
            f"{MAX_ACTIVE_JOB_ROUNDS:,}. Raise --nodes or --round_seconds, or take a part of the workload."
        )
    return None


def _check_size(cluster: GpuCluster, workload: Workload) -> None:
    """Refuses at once what would take too long at the requested sizes."""
    rules = cluster.rules
    rounds = (rules.restart_seconds + requested_seconds(cluster)) / rules.round_seconds
    ends = (workload.submit_times - workload.submit_times[0]) / rules.round_seconds + rounds
    advice = "Check the units of its times, raise --round_seconds, or take a part of it."
    if (needed := max(ends.max(), rounds @ workload.gpus / rules.capacity)) > MAX_ROUNDS:
        raise UserError(f"{workload.name} needs {needed:.3g} rounds or more; the limit is {MAX_ROUNDS:,}. {advice}")
    if rounds.sum() > MAX_JOB_ROUNDS:
        raise UserError(
            f"the jobs of {workload.name} run for {rounds.sum():.3g} rounds in all; the limit is {MAX_JOB_ROUNDS:,}. "
            + advice
        )
