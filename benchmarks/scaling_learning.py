"""The parts of scaling.py that ask whether many asynchronous workers learn as much from a step as few do.

They need no idle machine. Runs go side by side where there are cores to spare.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import measure
import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

Figures = dict[str, Any]
DL2_TEST_SEED = 9973
MAZE_WINDOW = 20


def cartpole(options: argparse.Namespace) -> Figures:
    """Async Q's preset: the mean of 20 greedy episodes after the same steps, with 2, 8 and 16 workers."""

    def judge(run_dir: str) -> float:
        return json.loads(measure.tfdist("evaluate", run_dir, "--episodes=20", "--json"))["mean_return"]

    returns = _over_seeds(["async_q", "--preset=cartpole"], (2, 8, 16), judge, options)
    shares = _relative(returns)
    return {"returns": returns, "of_two_workers": shares, "met": shares[8] >= 0.9 and shares[16] >= 0.8}


def maze(options: argparse.Namespace) -> Figures:
    """UNREAL's preset: the step at which it is solved, with 2 and 8 workers."""
    solved = _over_seeds(["unreal", "--preset=maze"], (2, 8), solved_at, options)
    if any(None in steps for steps in solved.values()):
        return {"solved_at": solved, "met": False}
    times = _relative(solved)[8]
    return {"solved_at": solved, "of_two_workers": times, "met": times <= 1.25}


def dl2_agents(options: argparse.Namespace) -> Figures:
    """The tuned preset's JCT on traces that play no part in training, with one agent and 8 asynchronous ones."""

    def judge(run_dir: str) -> float:
        flags = ["--preset=small", f"--checkpoint={run_dir}", f"--seed={DL2_TEST_SEED}", "--json"]
        return round(json.loads(measure.tfdist("dl2_compare", *flags))["DL2"]["jct"], 2)

    jcts = _over_seeds(["dl2", "--preset=small", "--preset=tuned", "--nosynchronous"], (1, 8), judge, options)
    times = _relative(jcts)[8]
    return {"jct": jcts, "of_one_agent": times, "met": times <= 1.03}


def episode_scores(run_dir: Path | str) -> tuple[np.ndarray, np.ndarray]:
    """The step and the score of every training episode of an UNREAL run."""
    events = EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()
    points = events.Scalars("score") if "score" in events.Tags()["scalars"] else []
    return np.array([point.step for point in points]), np.array([point.value for point in points])


def solved_at(run_dir: Path | str) -> int | None:
    """The first step at which the last 20 episodes of the maze score 0 or more on average."""
    steps, scores = episode_scores(run_dir)
    ends = range(MAZE_WINDOW, len(scores) + 1)
    return next((int(steps[end - 1]) for end in ends if scores[end - MAZE_WINDOW : end].mean() >= 0), None)


def _over_seeds(
    argv: list[str], counts: Sequence[int], judge: Callable[[str], Any], options: argparse.Namespace
) -> dict[int, list[Any]]:
    """For each number of workers, what `judge` says of each seed's run."""

    def run(workers: int, seed: int) -> Any:
        with tempfile.TemporaryDirectory() as run_dir:
            measure.tfdist(*argv, f"--num_workers={workers}", f"--seed={seed}", f"--run_dir={run_dir}", *options.flags)
            result = judge(run_dir)
        measure.emit(argv[0], f"{workers} workers", {"seed": seed, "result": result})
        return result

    numbers = range(options.first_seed, options.first_seed + options.seeds)
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as pool:
        started = {workers: [pool.submit(run, workers, seed) for seed in numbers] for workers in counts}
    return {workers: [one.result() for one in runs] for workers, runs in started.items()}


def _relative(results: dict[int, list[float]]) -> dict[int, float]:
    """The means over the seeds, as multiples of that of the fewest workers."""
    means = {workers: statistics.fmean(values) for workers, values in results.items()}
    base = means.pop(min(means))
    return {workers: round(mean / base, 3) for workers, mean in means.items()}
