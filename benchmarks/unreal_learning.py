"""Trains UNREAL on the maze, with its ablations, or on ViZDoom; plays the results, and draws the curves.

The runs are kept in --runs. Running this again resumes those that are unfinished.
"""

import argparse
from pathlib import Path

import measure
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scaling_learning import episode_scores, solved_at

import tfdist
from tfdist.cluster.tensorflow_setup import quiet_tensorflow

MAZE = ["--num_workers=2"]
VARIANTS = {
    "maze": {"unreal": MAZE, "uncorrected": [*MAZE, "--nocorrected"], "a3c": [*MAZE, "--preset=a3c"]},
    "doom": {"health_gathering": ["--preset=health_gathering", "--num_workers=2", "--max_time_step=1000000"]},
}
SMOOTHING = 20


def main() -> None:
    """Records each run in results/unreal_learning.json."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=VARIANTS)
    parser.add_argument("--runs", type=Path, default=Path("runs/unreal_learning"))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--episodes", type=int, default=30, help="to play with each result")
    parser.add_argument("--figure", type=Path, help="where to draw the curves")
    parser.add_argument("--no_training", action="store_true", help="take the runs as they are")
    options = parser.parse_args()
    quiet_tensorflow()
    from tfdist.rl.model import Trial

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    score_axes, count_axes = figure.subplots(1, 2) if options.task == "maze" else (figure.subplots(), None)
    for colour, (name, flags) in enumerate(VARIANTS[options.task].items()):
        for seed in range(options.seeds):
            run_dir = options.runs / f"{name}-{seed}"
            if not options.no_training:
                measure.tfdist("unreal", *flags, f"--seed={seed}", f"--run_dir={run_dir.resolve()}")
            steps, scores = episode_scores(run_dir)
            smooth = np.array([scores[max(0, end - SMOOTHING) : end].mean() for end in range(1, len(scores) + 1)])
            model = tfdist.load_model(run_dir)
            line = {"steps": model.checkpoint.step, "training_episodes": len(scores)}
            if options.task == "maze":
                line["solved_at"] = solved_at(run_dir)
            line |= model.evaluate(Trial(options.episodes, seed=1, max_steps=1000))
            measure.keep("unreal_learning", run_dir.name, line)
            style = {"color": f"C{colour}", "label": None if seed else name}
            score_axes.plot(steps, smooth, **style)
            if count_axes:
                count_axes.step(
                    [*steps, model.checkpoint.step], [*range(1, len(steps) + 1), len(steps)], where="post", **style
                )

    if count_axes:
        score_axes.set_yscale("symlog", linthresh=1)
        count_axes.set(xlabel="steps", ylabel="goals reached so far", yscale="log")
    else:
        random = random_scores(model.config, 100)
        measure.keep("unreal_learning", "random", {"mean_return": random.mean(), "std_return": random.std()})
        score_axes.axhline(random.mean(), color="grey", linestyle="--", label="random policy")
    score_axes.set(xlabel="steps", ylabel=f"score, mean of {SMOOTHING} episodes")
    score_axes.legend()
    for axes in figure.axes:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if options.figure:
        figure.savefig(options.figure, dpi=90)


def random_scores(config: object, count: int) -> np.ndarray:
    """The scores of uniformly random actions."""
    from tfdist.rl import evaluation
    from tfdist.rl.model import Trial
    from tfdist.rl.trajectory import Decision
    from tfdist.unreal.environment import make_environment

    rng, env = np.random.default_rng(0), make_environment(config)

    def policy(_: object) -> Decision:
        return Decision(rng.integers(env.action_space.n, size=1))

    return np.array([score for score, *_ in evaluation.play_episodes(env, policy, Trial(count, seed=1), 10_000)])


if __name__ == "__main__":
    main()
