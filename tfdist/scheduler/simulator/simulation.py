"""Running a workload from its first round to its last."""

from collections.abc import Callable, Sequence

import numpy as np

from tfdist.errors import UserError
from tfdist.jobs.simulation import UnfinishedError
from tfdist.scheduler.simulator.cluster import (
    MAX_STALLED_ROUNDS,
    GpuCluster,
    done,
    new_cluster,
    over,
    stalled,
    step,
    step_to_event,
)
from tfdist.scheduler.simulator.elastic import SCHEDULERS
from tfdist.scheduler.simulator.metrics import WorkloadOutcome, outcome_of, requested_seconds
from tfdist.scheduler.simulator.rigid import run_rigid
from tfdist.scheduler.simulator.settings import LEARNED, MAX_ROUNDS, RIGID, WorkloadSettings
from tfdist.scheduler.workloads.workload import Workload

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
) -> WorkloadOutcome:
    """Plays a workload under `scheduler`, or else under the hand-written scheduler called `name`.

    The one called `LEARNED` is asked only when a job has arrived or ended.

    Raises:
        UnfinishedError: The jobs stop advancing, or the limit on rounds is reached.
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
            raise UnfinishedError(
                f"{name} never finishes {job}: for {MAX_STALLED_ROUNDS:,} rounds, every job has waited or restarted."
            )
        raise UnfinishedError(f"{name} has not finished {job} after {MAX_ROUNDS:,} rounds, which is the limit.")
    return outcome_of(cluster)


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
