"""What async Q learns.

    python benchmarks/async_q_learning.py --seeds=5 --preset=cartpole
    python benchmarks/async_q_learning.py --run=runs/kung_fu --plot=docs/images/async_q_atari.png

The first trains each seed on two threads, with any other flags of `tfdist async_q`, and plays the result. The second
plays a finished run beside the random policy and every policy that holds one action.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from measure import read_metrics

from tfdist.cluster.tensorflow_setup import claim_devices, quiet_tensorflow

quiet_tensorflow()

import tfdist  # noqa: E402
from tfdist.async_q.config import AsyncQConfig  # noqa: E402
from tfdist.async_q.environment import make_environment  # noqa: E402
from tfdist.async_q.trainer import AsyncQ  # noqa: E402
from tfdist.rl import evaluation  # noqa: E402
from tfdist.rl.model import Trial  # noqa: E402
from tfdist.settings import arguments  # noqa: E402

EPISODES = 30
EPISODES_PER_HELD_ACTION = 2


def train_and_play(seed: int, flags: list[str]) -> dict[str, Any]:
    """The evaluation of a new run's last checkpoint."""
    with tempfile.TemporaryDirectory() as run_dir:
        argv = ["--num_workers=0", "--num_threads=2", *flags, f"--seed={seed}", f"--run_dir={run_dir}"]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            tfdist.train(AsyncQ, arguments.parse(AsyncQConfig, argv, AsyncQ.name).settings)
            return {"seed": seed, **tfdist.load_model(run_dir).evaluate(Trial(EPISODES))}


def blind_scores(config: AsyncQConfig, episodes: int, action: int | None) -> list[float]:
    """The scores of holding one action, or with None of uniform actions."""
    rng = np.random.default_rng(0)

    def policy(_: np.ndarray) -> tuple[np.ndarray, dict]:
        return rng.integers(config.num_actions, size=1) if action is None else np.array([action]), {}

    env = make_environment(config, training=False)
    return [score for score, *_ in evaluation.play(env, lambda: policy, Trial(episodes), config.n_step)]


def judge(run_dir: Path, picture: str | None) -> None:
    """Prints a run's score, then those of policies that do not look at the screen."""
    model = tfdist.load_model(run_dir)
    config, result = model.config, model.evaluate(Trial(EPISODES))
    print(json.dumps(result), flush=True)
    uniform = blind_scores(config, EPISODES, None)
    random = {"random_mean": statistics.fmean(uniform), "random_std": statistics.pstdev(uniform)}
    print(json.dumps(random), flush=True)
    if picture:
        plot(run_dir, result | random, picture)
    held = [blind_scores(config, EPISODES_PER_HELD_ACTION, action) for action in range(config.num_actions)]
    print(json.dumps({"held_action_means": list(map(statistics.fmean, held))}))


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
    """Prints a JSON line for each run."""
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--run", type=Path)
    parser.add_argument("--plot")
    options, flags = parser.parse_known_args()
    claim_devices(cores=1, gpu=None)
    if options.run:
        judge(options.run, options.plot)
        return
    for seed in range(1, options.seeds + 1):
        print(json.dumps(train_and_play(seed, flags)), flush=True)


if __name__ == "__main__":
    main()
