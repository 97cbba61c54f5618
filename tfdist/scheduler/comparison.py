"""`dl2_compare` on the general cluster."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tfdist.console import log
from tfdist.envs.user_code.imports import find_callable
from tfdist.jobs.comparison import JobColumns, SchedulerComparison, SchedulerResult, format_table
from tfdist.jobs.simulation import UnfinishedError
from tfdist.scheduler.config import WorkloadComparisonConfig
from tfdist.scheduler.simulator.cluster import new_cluster
from tfdist.scheduler.simulator.custom import CustomScheduler, SchedulerError
from tfdist.scheduler.simulator.metrics import WorkloadOutcome, jcts_alone, summarise
from tfdist.scheduler.simulator.settings import ELASTIC, LEARNED, RIGID
from tfdist.scheduler.simulator.simulation import Scheduler, simulate, too_slow_by_rounds
from tfdist.scheduler.workloads.sources import load_workloads
from tfdist.scheduler.workloads.workload import Workload

_MANY_JOBS = 50_000
# Each metric's heading and format.
_COLUMNS = {
    "mean_jct": ("Mean JCT (s)", ",.0f"),
    "p99_jct": ("p99 JCT", ",.0f"),
    "mean_queueing_delay": ("Queueing", ",.0f"),
    "makespan": ("Makespan", ",.0f"),
    "restarts_per_job": ("Restarts", ",.2f"),
    "gpu_hours": ("GPU-hours", ",.1f"),
    "mean_slowdown": ("Slowdown", ",.2f"),
    "mean_rho": ("Mean rho", ",.2f"),
    "max_rho": ("Max rho", ",.2f"),
}

# Makes a scheduler for one workload. None stands for the built-in scheduler of that name.
Maker = Callable[[Workload], Scheduler] | None


def compare(config: WorkloadComparisonConfig) -> SchedulerComparison:
    """The built-in schedulers, the user's and the learned one, on `--workload`."""
    extras = {name: _custom(name) for name in config.scheduler}
    if config.checkpoint is not None:
        extras[LEARNED] = _learned(config.checkpoint, config)
    workloads = load_workloads(config, config.seed)
    schedulers = dict.fromkeys(_baselines(config, workloads)) | extras

    refusal = None if schedulers.keys() <= set(RIGID) else too_slow_by_rounds(config, workloads)
    failures = []
    if refusal:
        failures.append(f"{', '.join(name for name in schedulers if name not in RIGID)} did not run: {refusal}")
        schedulers = {name: make for name, make in schedulers.items() if name in RIGID}
    outcomes: dict[str, list[WorkloadOutcome]] = {}
    for name, make in schedulers.items():
        if sum(map(len, workloads)) >= _MANY_JOBS:
            log.info(f"Running {name}.")
        try:
            outcomes[name] = [simulate(config, each, name, make(each) if make else None) for each in workloads]
        except (UnfinishedError, SchedulerError) as error:
            failures.append(str(error))

    figures = {name: summarise(runs) for name, runs in outcomes.items()}
    bounds = [jcts_alone(new_cluster(config, workload)).mean() for workload in workloads]
    figures["bound_alone"] = {"mean_jct": float(np.mean(bounds))}
    results = {name: list(map(_result, workloads, runs)) for name, runs in outcomes.items()}
    return SchedulerComparison(results, figures, _table(figures), failures, "seconds")


def _baselines(config: WorkloadComparisonConfig, workloads: Sequence[Workload]) -> Sequence[str]:
    if config.baselines:
        return config.baselines
    if config.checkpoint is not None or any(workload.elastic for workload in workloads):
        return (*RIGID, *ELASTIC)
    log.info(f"No job has a table in --throughputs, so {', '.join(ELASTIC)} run only if --baselines names them.")
    return RIGID


def _custom(name: str) -> Maker:
    function = find_callable("scheduler", name)
    return functools.partial(CustomScheduler, name, function)


def _learned(path: str, config: WorkloadComparisonConfig) -> Maker:
    from tfdist.scheduler.inference import load_scheduler  # Only a checkpoint needs TensorFlow.

    scheduler = load_scheduler(path, config)
    return lambda _: scheduler


def _result(workload: Workload, outcome: WorkloadOutcome) -> SchedulerResult:
    jobs: JobColumns = {"id": workload.ids, "model": workload.models, "gpus": workload.gpus, **outcome.jobs}
    return SchedulerResult(workload.name, jobs, outcome.bin_edges, outcome.waiting, {"GPUs": outcome.utilisation})


def _table(figures: Mapping[str, Mapping[str, float]]) -> str:
    rows = [["Scheduler", *(heading for heading, _ in _COLUMNS.values())]]
    for name, row in figures.items():
        rows.append([name, *(format(value, _COLUMNS[metric][1]) for metric, value in row.items())])
    return format_table(rows)
