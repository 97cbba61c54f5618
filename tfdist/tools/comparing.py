"""`tfdist compare`: runs, grouped by their settings, with statistics over the seeds.

The interquartile mean and the percentile bootstrap follow Agarwal et al. 2021, arXiv 2108.13264.
"""

import collections
import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdist import json_values
from tfdist.checkpoint import Checkpoint, finding, reading
from tfdist.console import say, show
from tfdist.errors import UserError
from tfdist.plotting import PlotFile
from tfdist.settings import suggest
from tfdist.settings.fields import shell_flags
from tfdist.tools import loading
from tfdist.tools.config import Comparison
from tfdist.training.config import TrainingConfig
from tfdist.training.run_directory import EVALUATIONS, METRICS

_RESAMPLES = 10_000
_FINAL_SHARE = 0.1
_PLOTTED_POINTS = 200
_CLUSTER_SIZE = ("num_workers", "num_threads")  # The flags of one launch that change what is learned.


@dataclasses.dataclass(frozen=True)
class Run:
    """A run's folder.

    Attributes:
        settings: Those that can change the result, but for the seed.
        curves: By tag, rows of environment steps and a value.
    """

    path: Path
    command: str
    seed: int
    settings: Mapping[str, Any]
    curves: Mapping[str, np.ndarray]

    def score(self, tag: str) -> float:
        """The last evaluation; or for any other tag, which is noisier, the mean over the last tenth of the steps."""
        steps, values = self.curves[tag].T
        return float(values[-1] if tag.startswith("eval/") else values[steps >= (1 - _FINAL_SHARE) * steps[-1]].mean())


def compare(config: Comparison, *folders: str) -> None:
    """Prints each group's statistics, and draws their curves."""
    plot = PlotFile(config.plot, inches=(8, 5)) if config.plot else None
    runs = _find_runs(folders)
    tag = config.tag or ("eval/return" if all("eval/return" in run.curves for run in runs) else "episode/return")
    if not any(tag in run.curves for run in runs):
        tags = sorted({name for run in runs for name in run.curves})
        raise UserError(
            f"no run has {tag} yet.{suggest(tag, tags)} --tag can be {', '.join(tags) or 'nothing so far'}."
        )
    for run in runs:
        if tag not in run.curves:
            say(f"Warning: leaving out {run.path}, which has no {tag}.")
    groups = _grouped([run for run in runs if tag in run.curves])
    rows = sorted((_describe(label, members, tag) for label, members in groups.items()), key=lambda row: -row["mean"])
    if plot:
        _draw(plot.figure, {row["label"]: groups[row["label"]] for row in rows}, tag)
        plot.write(dpi=110)
    show(json.dumps({"tag": tag, "groups": rows}) if config.json else _table(rows, tag))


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


def _find_runs(folders: Sequence[str]) -> list[Run]:
    found: dict[Path, Path] = {}
    for folder in (Path(name).expanduser() for name in folders):
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder")
        for path in sorted(_run_folders(folder, set())):
            found.setdefault(path.resolve(), path)
    if runs := list(filter(None, map(_read_run, found.values()))):
        return runs
    raise UserError(f"there is no run at or below {', '.join(folders)}. A run has {METRICS} and a checkpoint.")


def _run_folders(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, as TensorBoard does, but not in circles."""
    for parent, children, files in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            children.clear()
        elif METRICS in files:
            yield Path(parent)
        seen.add(real)


def _read_run(path: Path) -> Run | None:
    header = next(filter(None, map(reading.read_header, finding.in_directory(path))), None)
    if not header:
        say(f"Warning: leaving out {path}, which has no checkpoint to tell its settings.")
        return None
    curves = _read_curves(path / METRICS) | _read_curves(path / EVALUATIONS)
    return Run(path, header["command"], header["settings"].get("seed", 0), _settings(header), curves)


def _settings(header: Mapping[str, Any]) -> dict[str, Any]:
    """A flag that is newer than the run has its default. A user's own system is known only by what it stored."""
    model = loading.model_class(Checkpoint(Path(), {}, header["command"]))
    config_class = model.config_class if model else TrainingConfig
    config_class.typed(header["settings"])  # Refuses a setting of the wrong type.
    flags = config_class.flags()
    values = json.loads(json.dumps(config_class.defaults())) | header["settings"]

    def matters(name: str) -> bool:
        if name.endswith("_seed") or name == "seed":
            return False
        if name not in flags:
            return not model
        return name in _CLUSTER_SIZE or not (flags[name].per_task or flags[name].place or flags[name].inert)

    return {name: value for name, value in values.items() if matters(name)}


def _read_curves(path: Path) -> dict[str, np.ndarray]:
    points = collections.defaultdict(list)
    for line in path.read_text("utf-8-sig", errors="replace").splitlines() if path.exists() else ():
        # A running trainer may be in mid-line, and another program may have added lines.
        with contextlib.suppress(ValueError, LookupError, AttributeError, TypeError, OverflowError):
            values = json_values.parse(line)
            steps = int(values["env_steps"])
            for tag, value in values.items():
                if isinstance(value, int | float):
                    points[tag].append((float(steps), float(value)))
    return {tag: np.array(rows, np.float64) for tag, rows in points.items() if rows}


def _grouped(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """By a label, which has the flags in which runs of the same command differ."""
    groups = collections.defaultdict(list)
    for run in runs:
        others = [other.settings for other in runs if other.command == run.command]
        names = sorted(name for name, value in run.settings.items() if any(it.get(name) != value for it in others))
        own = {name: tuple(value) if isinstance(value := run.settings[name], list) else value for name in names}
        groups[f"{run.command} {shell_flags(own)}".strip()].append(run)
    return groups


def _describe(label: str, runs: Sequence[Run], tag: str) -> dict[str, Any]:
    scores, ends = np.array([run.score(tag) for run in runs]), [int(run.curves[tag][-1, 0]) for run in runs]
    if len({run.seed for run in runs}) < len(runs):
        say(f"Warning: runs of {label} share a seed, so its intervals may be too narrow.")
    if min(ends) < max(ends) / 2:
        say(f"Warning: the runs of {label} end between {min(ends):,} and {max(ends):,} steps. Are all finished?")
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

    cells = [[tag, "runs", "env steps", "mean [95%]", "IQM [95%]"]]
    for row in rows:
        counts = [str(len(row["runs"])), f"{min(run['env_steps'] for run in row['runs']):,}"]
        cells.append([row["label"], *counts, with_interval(row, "mean"), with_interval(row, "iqm")])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _draw(figure: Any, groups: Mapping[str, Sequence[Run]], tag: str) -> None:
    """Each group's mean with its bootstrap interval, over the steps that all its runs have reached."""
    axes = figure.subplots()
    for label, runs in groups.items():
        curves = [_thinned(run.curves[tag]) for run in runs]
        last = min(curve[-1, 0] for curve in curves)
        first = min(last, max(curve[0, 0] for curve in curves))
        steps = np.unique(np.linspace(first, last, _PLOTTED_POINTS))
        values = np.array([np.interp(steps, *curve.T) for curve in curves])
        name = f"{label} (n = {len(runs)})".replace("$", r"\$")
        (line,) = axes.plot(steps, values.mean(axis=0), label=name, marker="o" if len(steps) == 1 else None)
        if len(runs) > 1:
            low, high = np.transpose([bootstrap(column, np.mean) for column in values.T])
            axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set(xlabel="environment steps", ylabel=f"{tag}: mean and 95% interval")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", fontsize="small", frameon=False)


def _thinned(curve: np.ndarray) -> np.ndarray:
    """Means of neighbouring points, so that a long curve is not sampled at random ones."""
    return np.array([part.mean(axis=0) for part in np.array_split(curve, min(len(curve), _PLOTTED_POINTS))])
