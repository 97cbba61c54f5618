"""Plays finished Atari runs, keeps their curves in results/atari.json, and draws them beside published points.

    tfdist async_q --preset=pong --seed=1 --run_dir=runs/pqn_pong_1
    python benchmarks/atari_learning.py runs/pqn_pong_1

An entry has the name of its run's folder. Without a run it only draws. `--agent=PREFIX` also saves the last run's
weights without its optimiser, which is how docs/examples/pong is made.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import measure
from matplotlib.figure import Figure

import tfdist
from tfdist import checkpoint
from tfdist.rl.model import Trial

GAMES = 30
RESULTS = measure.HERE / "results" / "atari.json"
PICTURE = measure.HERE.parent / "docs" / "images" / "atari.png"
_CURVE_POINTS = 50
# Training scores by millions of steps, read off the plots in CleanRL's documentation.
PUBLISHED = {
    "PongNoFrameskip-v4": {"CleanRL's PQN": {1: 0, 1.6: 18}, "CleanRL's PPO": {1: -9, 2: 12, 3.5: 18}},
    "BreakoutNoFrameskip-v4": {"CleanRL's PQN": {1: 15, 2: 37}},
}


def judge(run_dir: Path) -> dict[str, Any]:
    """The last weights' games, and the mean of the last 100 games in training as (steps, seconds, score)."""
    model = tfdist.load_model(run_dir)
    lines = [line for line in measure.read_metrics(run_dir) if "recent_return" in line]
    thinned = lines[:: -max(len(lines) // _CURVE_POINTS, 1)][::-1]
    return model.evaluate(Trial(GAMES)) | {
        "algorithm": getattr(model.config, "algorithm", model.system),
        "seed": model.config.seed,
        "steps": model.checkpoint.env_steps,
        "minutes": round(model.checkpoint.seconds / 60, 1),
        "curve": [[line["env_steps"], round(line["seconds"]), round(line["recent_return"], 1)] for line in thinned],
    }


def save_agent(run_dir: Path, prefix: Path) -> None:
    """The network and its settings, at a third of a checkpoint's size."""
    model = tfdist.load_model(run_dir)
    settings = dict(model.checkpoint.settings) | {"run_dir": ""}
    checkpoint.write(model.checkpoint.replace(path=prefix, arrays=model.serving().weights, settings=settings, state={}))


def plot() -> None:
    """One chart for each game."""
    results = json.loads(RESULTS.read_text())
    games = sorted({run["env_name"] for run in results.values()}, reverse=True)
    figure = Figure(figsize=(5.5 * len(games), 3.6), layout="constrained")
    for axes, game in zip(figure.subplots(1, len(games), squeeze=False)[0], games, strict=True):
        for name, run in results.items():
            if run["env_name"] == game:
                steps, _, scores = zip(*run["curve"], strict=True)
                (line,) = axes.plot([step / 1e6 for step in steps], scores, label=f"{name}, {run['minutes']:.0f} min")
                axes.plot(run["steps"] / 1e6, run["mean_return"], "*", color=line.get_color(), markersize=10)
        for marker, (name, points) in zip("os^", PUBLISHED.get(game, {}).items(), strict=False):
            axes.plot(list(points), list(points.values()), marker, color="grey", label=name)
        axes.set(title=game, xlabel="millions of steps", ylabel="score in training; star: evaluation")
        axes.legend(fontsize="small")
    figure.savefig(PICTURE, dpi=90)


def main() -> None:
    """Prints a JSON line for each run."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", type=Path)
    parser.add_argument("--agent", type=Path)
    options = parser.parse_args()
    if options.agent:
        save_agent(options.runs[-1], options.agent)
    for run_dir in options.runs:
        entry = judge(run_dir)
        measure.record(RESULTS, run_dir.name, entry)
        measure.emit("atari", run_dir.name, {key: value for key, value in entry.items() if key != "curve"})
    plot()


if __name__ == "__main__":
    main()
