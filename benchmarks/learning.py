"""What the plain commands reach on small tasks, over several seeds.

    python benchmarks/learning.py
    python benchmarks/learning.py a3c_cartpole --seeds=101,102 --results=/tmp/trial.json --learning_rate=0.001

Other flags go to the command. Each case replaces its own entry in results/learning.json. Presets are tuned on seeds
above 100, and reported on 1 to 5.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import measure
import numpy as np

EPISODES = 50
_BLIND = ["--env_name=CartPole-v1", "--env_wrappers=learning:without_velocities", "--preset=cartpole_lstm"]
# The command, and the mean return that counts as solved.
CASES = {
    "ppo_cartpole": (["ppo", "--preset=cartpole"], 475),
    "ppo_acrobot": (["ppo", "--preset=acrobot"], -100),
    "ppo_pendulum": (["ppo", "--preset=pendulum"], -250),
    "ppo_lstm": (["ppo", *_BLIND], 475),
    "ppo_without_lstm": (["ppo", *_BLIND, "--lstm_size=0"], 475),
    "ppo_minigrid": (["ppo", "--preset=minigrid"], 0.9),
    "ppo_taxi": (["ppo", "--preset=taxi"], 7),
    "a3c_cartpole": (["a3c", "--preset=cartpole"], 475),
    "a3c_pendulum": (["a3c", "--preset=pendulum"], -300),
    "one_step_q_cartpole": (["async_q", "--preset=cartpole"], 195),
    "sarsa_cartpole": (["async_q", "--preset=cartpole_sarsa"], 195),
    "n_step_q_cartpole": (["async_q", "--preset=cartpole_n_step_q"], 400),
    "pqn_cartpole": (["async_q", "--preset=cartpole_pqn"], 475),
}


def without_velocities(env: gymnasium.Env) -> gymnasium.Env:
    """CartPole's position and angle alone, so that a policy needs memory."""
    space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation[[0, 2]], space)


def learn(argv: list[str], seed: int) -> dict[str, Any]:
    """One run. `seconds` include its start-up; `mean_return` is of the last weights' greedy actions."""
    import tfdist
    from tfdist.rl.model import Trial

    with tempfile.TemporaryDirectory() as run_dir:
        began = time.monotonic()
        measure.tfdist(*argv, f"--seed={seed}", f"--run_dir={run_dir}")
        seconds = round(time.monotonic() - began)
        model = tfdist.load_model(run_dir)
        played = model.evaluate(Trial(EPISODES, seed))["mean_return"]
    return {"seed": seed, "steps": model.checkpoint.env_steps, "seconds": seconds, "mean_return": round(played, 2)}


def main() -> None:
    """Prints a JSON line for each run, and writes them all."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--seeds", default="1,2,3,4,5")
    parser.add_argument("--results", type=Path, default=measure.HERE / "results" / "learning.json")
    options, flags = parser.parse_known_args()
    for case in options.cases or CASES:
        (argv, target), runs = CASES[case], []
        for seed in map(int, options.seeds.split(",")):
            runs.append(learn([*argv, *flags], seed))
            measure.emit(case, " ".join(flags), runs[-1])
        solved = sum(run["mean_return"] >= target for run in runs)
        entry = {"command": [*argv, *flags], "target": target, "solved": solved, "runs": runs}
        measure.record(options.results, " ".join([case, *flags]), entry)


if __name__ == "__main__":
    main()
