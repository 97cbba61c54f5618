"""The commands `dl2` and `dl2_compare`. Each takes the flags of two systems, `dl2` and `scheduler`, and runs one.

A flag that only the other system has is refused, since it would silently do nothing.
"""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from tfdist.console import show
from tfdist.dl2.config import DL2Config, TraceComparisonConfig
from tfdist.errors import UserError
from tfdist.scheduler.config import PolicySearchSettings, SchedulerConfig, WorkloadComparisonConfig
from tfdist.settings import Sources, flag

if TYPE_CHECKING:
    from tfdist.training.system import System


@dataclasses.dataclass(frozen=True, kw_only=True)
class DL2Flags(DL2Config, PolicySearchSettings):
    """What the command line of `tfdist dl2` may hold."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DL2CompareFlags(TraceComparisonConfig, WorkloadComparisonConfig):
    """What the command line of `tfdist dl2_compare` may hold."""

    json: bool = flag(False, "Print JSON in place of the table.")
    plot: str | None = flag(None, "Draw the JCTs, the queue and the cluster's use into this image file.", place=True)
    jobs_out: str | None = flag(None, "Write each job's figures under each scheduler to this CSV file.", place=True)


def choose(sources: Sources[DL2Flags]) -> tuple[type[System[Any]], Sources[Any]]:
    """The system of the simulator that the flags or the run's folder name, and the flags as its settings."""
    from tfdist.dl2.trainer import DL2
    from tfdist.scheduler.trainer import SchedulerTrainer
    from tfdist.training import startup

    flags = sources.resolve()
    if flags.eval_every:
        raise UserError("dl2 evaluates on its validation traces and keeps `best` by itself: use --val_interval")
    stored = startup.stored_settings(DL2.name, flags)
    original, general = DL2Config.flags().keys(), SchedulerConfig.flags().keys()
    if flags.general_cluster or flags.workload is not None or stored.get("general_cluster"):
        sources.refuse(original - general, "is for the original's simulator, and has no effect on the general cluster.")
        return SchedulerTrainer, sources.for_class(SchedulerConfig)
    sources.refuse(general - original, "is for the general cluster. Add --preset=workload.")
    return DL2, sources.for_class(DL2Config)


def compare(sources: Sources[DL2CompareFlags]) -> None:
    """Prints every scheduler's figures. One that fails is left out, and reported as an error at the end."""
    from tfdist.dl2.comparison import compare as compare_on_traces
    from tfdist.jobs.comparison import JobsFile, draw
    from tfdist.plotting import PlotFile
    from tfdist.scheduler.comparison import compare as compare_on_workloads

    flags = sources.resolve()
    plot = PlotFile(flags.plot, inches=(15, 8)) if flags.plot else None
    inputs = [flags.workload, flags.throughputs, flags.trace, flags.speed_file]
    jobs_file = JobsFile(flags.jobs_out, inputs) if flags.jobs_out else None
    original, general = TraceComparisonConfig.flags().keys(), WorkloadComparisonConfig.flags().keys()
    if flags.workload is None:
        sources.refuse(general - original, "is for the general cluster. Add --workload=FILE, or --workload=generated.")
        comparison = compare_on_traces(sources.for_class(TraceComparisonConfig))
    else:
        sources.refuse(
            original - general,
            "is for the original's simulator, and has no effect with --workload. The general cluster has --nodes, "
            "--gpus_per_node, --throughputs, --round_seconds and --restart_seconds.",
        )
        comparison = compare_on_workloads(flags)
    if comparison.results:
        show(json.dumps(comparison.figures) if flags.json else comparison.table)
        if jobs_file:
            jobs_file.save(comparison)
        if plot:
            draw(plot, comparison)
    if comparison.failures:
        raise UserError("\n".join(comparison.failures))
