"""`tfdist dl2_compare`: one workload through every scheduler."""

import json
from collections.abc import Mapping

import numpy as np

from tfdist.console import say, show
from tfdist.dl2.acting.playing import run_baseline, run_policy
from tfdist.dl2.compare_config import CompareConfig
from tfdist.dl2.plot import Plot
from tfdist.envs.scheduling.settings import HEURISTICS, MAX_JOBS, MAX_SLOTS
from tfdist.envs.scheduling.simulation import Outcome, UnfinishedError, mean_figures, shortest_jcts
from tfdist.envs.scheduling.trace_file import read_trace
from tfdist.envs.scheduling.traces import generate_traces
from tfdist.errors import UserError

_MAX_GENERATED_JOBS = 10 * MAX_JOBS


def main(config: CompareConfig) -> None:
    """Prints every scheduler's figures. One that never finishes is left out, and reported as an error at the end."""
    settings = config.with_defaults(max_ts_len=MAX_SLOTS).resolved()
    plot = Plot(config.plot) if config.plot else None
    if config.trace is not None:
        traces = [read_trace(config.trace)]
    elif config.val_dataset * settings.tot_num_jobs > _MAX_GENERATED_JOBS:
        raise UserError(f"--val_dataset times --tot_num_jobs is above the limit of {_MAX_GENERATED_JOBS} jobs.")
    else:
        traces = generate_traces(settings, config.seed, config.val_dataset)
    names = list(HEURISTICS)
    if config.checkpoint is not None:
        from tfdist.dl2.loading import load_policy  # Only a checkpoint needs TensorFlow.

        settings, weights = load_policy(config.checkpoint, settings, traces)
        names.append("DL2")

    outcomes: dict[str, list[Outcome]] = {}
    failures = []
    for name in names:
        if sum(map(len, traces)) >= MAX_JOBS // 10:
            say(f"Running {name}.")
        try:
            if name == "DL2":
                outcomes[name] = run_policy(settings, weights, traces, config.seed)
            else:
                outcomes[name] = run_baseline(settings, name, traces, config.seed)
        except UnfinishedError as error:
            failures.append(str(error))

    figures = {name: mean_figures(runs) for name, runs in outcomes.items()}
    if figures:
        bound = float(np.mean([shortest_jcts(settings, trace).mean() for trace in traces]))
        show(json.dumps(figures) if config.json else _table(figures, bound))
        if plot:
            plot.save(settings, traces, outcomes)
    if failures:
        raise UserError("\n".join(failures))


def _table(figures: Mapping[str, Mapping[str, float]], bound: float) -> str:
    def against_drf(jct: float) -> str:
        return f"{jct / figures['DRF']['jct'] - 1:+.1%}" if "DRF" in figures else ""

    rows = [("Scheduler", "JCT", "vs DRF", "Makespan", "Reward")]
    for name, row in figures.items():
        rows.append(
            (name, f"{row['jct']:.3f}", against_drf(row["jct"]), f"{row['makespan']:.2f}", f"{row['reward']:.4f}")
        )
    rows.append(("Lower bound", f"{bound:.3f}", against_drf(bound), "", ""))
    return "\n".join((f"{name:<12}" + "".join(f" {cell:>10}" for cell in cells)).rstrip() for name, *cells in rows)
