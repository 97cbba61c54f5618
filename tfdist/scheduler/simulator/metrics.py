"""How a workload went: each job's figures, and their summary. Times are in seconds."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfdist.jobs.simulation import mean_contention
from tfdist.scheduler.simulator.cluster import NO_TABLE, GpuCluster


@dataclasses.dataclass(frozen=True, eq=False)
class WorkloadOutcome:
    """A finished workload.

    Attributes:
        jobs: An array in job order for each of submit_time, start_time, end_time, jct, queueing_delay, restarts,
            gpu_hours, slowdown and rho.
        bin_edges: The times that bound the bins of the next two.
        waiting: The mean number of active jobs without GPUs.
        utilisation: The mean share of the GPUs that jobs hold.
    """

    jobs: dict[str, np.ndarray]
    bin_edges: np.ndarray
    waiting: np.ndarray
    utilisation: np.ndarray


def outcome_of(cluster: GpuCluster) -> WorkloadOutcome:
    """The figures of a cluster that is done."""
    rules, now, jobs = cluster.rules, cluster.now, cluster.jobs
    submit_times, end_times = jobs["submit_time"].copy(), jobs["end_time"].copy()
    jcts = end_times - submit_times
    shares = rules.capacity / mean_contention(submit_times, end_times)
    per_job = {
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
    return WorkloadOutcome(per_job, edges * rules.round_seconds, waiting, gpus / rules.capacity)


def summarise(outcomes: Sequence[WorkloadOutcome]) -> dict[str, float]:
    """The p99 and the largest rho over all workloads' jobs, and the mean of the workloads' other figures."""

    def mean(name: str) -> float:
        return float(np.mean([outcome.jobs[name].mean() for outcome in outcomes]))

    spans = [outcome.jobs["end_time"].max() - outcome.jobs["submit_time"].min() for outcome in outcomes]
    return {
        "mean_jct": mean("jct"),
        "p99_jct": float(np.percentile(np.concatenate([outcome.jobs["jct"] for outcome in outcomes]), 99)),
        "mean_queueing_delay": mean("queueing_delay"),
        "makespan": float(np.mean(spans)),
        "restarts_per_job": mean("restarts"),
        "gpu_hours": float(np.mean([outcome.jobs["gpu_hours"].sum() for outcome in outcomes])),
        "mean_slowdown": mean("slowdown"),
        "mean_rho": mean("rho"),
        "max_rho": float(max(outcome.jobs["rho"].max() for outcome in outcomes)),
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
