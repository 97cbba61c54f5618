"""Plays a finished run of the original's algorithm beside the random policy and every policy that holds one action.

    python benchmarks/async_q_learning.py runs/kung_fu --plot=docs/images/async_q_atari.png

The figures go to results/async_q_learning.json.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from measure import keep, read_metrics

from tfdist.cluster.tensorflow_setup import claim_devices, quiet_tensorflow

quiet_tensorflow()

import tfdist  # noqa: E402
from tfdist import rl  # noqa: E402
from tfdist.async_q.config import AsyncQConfig  # noqa: E402
from tfdist.async_q.environment import make_environment  # noqa: E402
from tfdist.rl import evaluation  # noqa: E402
from tfdist.rl.model import Trial  # noqa: E402

EPISODES = 30
EPISODES_PER_HELD_ACTION = 2


def blind_scores(config: AsyncQConfig, episodes: int, action: int | None) -> list[float]:
    """The scores of holding one action, or with None of uniform actions."""
    rng = np.random.default_rng(0)

    def policy(_: object) -> rl.Decision:
        return rl.Decision(rng.integers(config.num_actions, size=1) if action is None else np.array([action]))

    env = make_environment(config, training=False)
    return [score for score, *_ in evaluation.play_episodes(env, policy, Trial(episodes), config.n_step)]


def judge(run_dir: Path, picture: str | None) -> None:
    """Records a run's score, and those of policies that do not look at the screen."""
    model = tfdist.load_model(run_dir)
    config, result = model.config, model.evaluate(Trial(EPISODES))
    uniform = blind_scores(config, EPISODES, None)
    result |= {"random_mean": statistics.fmean(uniform), "random_std": statistics.pstdev(uniform)}
    held = [blind_scores(config, EPISODES_PER_HELD_ACTION, action) for action in range(config.num_actions)]
    keep("async_q_learning", config.env_name, result | {"held_action_means": list(map(statistics.fmean, held))})
    if picture:
        plot(run_dir, result, picture)


def plot(run_dir: Path, result: dict[str, Any], path: str) -> None:
    """The training score against steps, with the random policy's and the final evaluation."""
    from matplotlib.figure import Figure

    lines = [line for line in read_metrics(run_dir) if "recent_return" in line]
    steps = [line["step"] / 1000 for line in lines]
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, [line["recent_return"] for line in lines], label="training, last 100 games")
    axes.plot(steps[-1], result["mean_return"], "o", label=f"evaluation, {EPISODES} games")
    axes.axhline(result["random_mean"], color="grey", linestyle="--", label="random policy")
    axes.set(xlabel="thousands of steps", ylabel="score", title=f"Async Q on {result['env_name']}", ylim=(0, None))
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    """Judges the run that is named."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--plot")
    options = parser.parse_args()
    claim_devices(cores=1, gpu=None)
    judge(options.run, options.plot)


if __name__ == "__main__":
    main()
