"""`tfdist compare`: runs, grouped by their settings, with statistics over the seeds.

The interquartile mean and the percentile bootstrap follow Agarwal et al. 2021, arXiv 2108.13264.
"""

import json
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfdist.console import log, show
from tfdist.errors import UserError
from tfdist.plotting import PlotFile
from tfdist.settings import suggest
from tfdist.tools import experiments
from tfdist.tools.config import CompareFlags
from tfdist.tools.experiments import Run
from tfdist.training.hooks.best import lower_is_better

_RESAMPLES = 10_000
_PLOTTED_POINTS = 200
_COLOURS, _LINE_STYLES = 10, ("-", "--", ":", "-.")
_JCTS = ("val_jct", "Central JCT", "train/jct")  # DL2's validation; or without one, the training of either simulator.


def compare(config: CompareFlags, folders: Sequence[str]) -> None:
    """Prints each group's statistics, the best first, and draws their curves."""
    plot = PlotFile(config.plot, inches=(8, 4.5)) if config.plot else None
    runs = experiments.find_runs(folders)
    tag = config.tag or _default_tag(runs)
    if not any(tag in run.curves for run in runs):
        tags = sorted({_printable(name) for run in runs for name in run.curves})
        raise UserError(
            f"no run has {tag} yet.{suggest(tag, tags)} --tag can be {', '.join(tags) or 'nothing so far'}."
        )
    for run in runs:
        if tag not in run.curves:
            log.warning(f"leaving out {run.path}, which has no {tag}.")
    groups = experiments.grouped([run for run in runs if tag in run.curves], tag)
    rows = [_describe(label, members, tag) for label, members in groups.items()]
    rows.sort(key=lambda row: row["mean"], reverse=not lower_is_better(tag))
    if plot:
        _draw(plot, {row["label"]: groups[row["label"]] for row in rows}, tag)
        plot.write(dpi=110)
    result = {"tag": tag, "lower_is_better": lower_is_better(tag), "groups": rows}
    show(json.dumps(result) if config.json else _table(rows, tag))


def _default_tag(runs: Sequence[Run]) -> str:
    if all(run.command == "dl2" for run in runs):
        return next((tag for tag in _JCTS if any(tag in run.curves for run in runs)), _JCTS[0])
    return "eval/return" if all("eval/return" in run.curves for run in runs) else "episode/return"


def _printable(text: str) -> str:
    """A run's own text may hold line breaks, a terminal's escapes, or bytes that are no characters."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def interquartile_mean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """The mean without the lowest and the highest quarter, each rounded down to whole values."""
    count = values.shape[axis]
    return np.sort(values, axis).take(range(count // 4, count - count // 4), axis).mean(axis)


def bootstrap(values: np.ndarray, statistic: Callable[..., np.ndarray]) -> list[float] | None:
    """The 95% interval of a statistic, from resampling the runs. One run has none."""
    if len(values) < 2:
        return None
    resampled = np.random.default_rng(0).choice(values, (_RESAMPLES, len(values)))
    return np.percentile(statistic(resampled, axis=-1), [2.5, 97.5]).tolist()


def _describe(label: str, runs: Sequence[Run], tag: str) -> dict[str, Any]:
    scores, ends = np.array([run.score(tag) for run in runs]), [run.end(tag) for run in runs]
    if len({run.seed for run in runs}) < len(runs):
        log.warning(f"runs of {_printable(label)} share a seed, so its intervals may be too narrow.")
    if len(runs) > 1 and experiments.SPACES in runs[0].traits:
        log.warning(f"the runs of {_printable(label)} store only the name of a lambda, so theirs may differ.")
    return {
        "label": label,
        "runs": [
            {"path": str(run.path), "seed": run.seed, "env_steps": end, "score": float(score)}
            for run, end, score in zip(runs, ends, scores, strict=True)
        ],
        "mean": float(scores.mean()),
        "mean_interval": bootstrap(scores, np.mean),
        "iqm": float(interquartile_mean(scores)),
        "iqm_interval": bootstrap(scores, interquartile_mean),
    }


def _table(rows: Sequence[Mapping[str, Any]], tag: str) -> str:
    def with_interval(row: Mapping[str, Any], key: str) -> str:
        interval = row[f"{key}_interval"]
        return f"{row[key]:.5g}" + (f" [{interval[0]:.5g}, {interval[1]:.5g}]" if interval else "")

    cells = [
        [f"{tag} (lower is better)" if lower_is_better(tag) else tag, "runs", "env steps", "mean [95%]", "IQM [95%]"]
    ]
    for row in rows:
        counts = [str(len(row["runs"])), f"{min(run['env_steps'] for run in row['runs']):,}"]
        cells.append([_printable(row["label"]), *counts, with_interval(row, "mean"), with_interval(row, "iqm")])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _draw(plot: PlotFile, groups: Mapping[str, Sequence[Run]], tag: str) -> None:
    """Each group's mean with its bootstrap interval, over the steps that all its runs have reached."""
    axes = plot.figure.subplots()
    entries = {}
    for index, (label, runs) in enumerate(groups.items()):
        curves = [_thinned(run.curves[tag]) for run in runs]
        last = min(curve[-1, 0] for curve in curves)
        first = min(last, max(curve[0, 0] for curve in curves))
        steps = np.unique(np.linspace(first, last, _PLOTTED_POINTS))
        values = np.array([np.interp(steps, *curve.T) for curve in curves])
        style = _LINE_STYLES[index // _COLOURS % len(_LINE_STYLES)]
        (line,) = axes.plot(steps, values.mean(axis=0), linestyle=style, marker="o" if len(steps) == 1 else None)
        entries[f"{_printable(label)} (n = {len(runs)})"] = line
        if len(runs) > 1:
            low, high = np.transpose([bootstrap(column, np.mean) for column in values.T])
            axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set_xlabel("environment steps" if any(run.env_steps for runs in groups.values() for run in runs) else "steps")
    axes.set_ylabel(textwrap.fill(f"{_printable(tag)}: mean and 95% interval", 45), parse_math=False)
    axes.grid(alpha=0.3)
    plot.add_legend(entries)


def _thinned(curve: np.ndarray) -> np.ndarray:
    """Means of neighbouring points, so that a long curve is not sampled at random ones."""
    return np.array([part.mean(axis=0) for part in np.array_split(curve, min(len(curve), _PLOTTED_POINTS))])
