"""Batched simulators and games with several agents, beside the plain list and beside Stable-Baselines3.

    python benchmarks/batched.py cartpole spread atari --sb3_python=PATH/bin/python

cartpole: PPO on 256 CartPoles, as one native batch and as a list, each in one process. It needs an idle machine.
spread: PPO on mpe2's simple_spread. Every policy plays the same games with its most likely actions.
atari: ale-py's own batch beside --atari_protocol, for the same actions.

The peer's Python needs stable-baselines3, supersuit, mpe2 and absl-py. Results go to results/batched.json.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import measure
import numpy as np

GAMES = 100  # Of simple_spread, for each policy.
EPISODES = 20
ATARI_STEPS, ATARI_ROWS = 600, 8
ONE_PROCESS = ["--num_workers=0", "--num_threads=1"]
_FIRST_GAME = 1_000_000  # No run trains on these seeds.
_SOLVED = 475


def cartpole(seed: int, sb3_python: str) -> dict[str, Any]:
    """Steps per second are over the whole of training, and the return is that of the last weights."""
    import tfdist
    from tfdist.rl.model import Trial

    flags, figures = ["--preset=cartpole_batched", f"--seed={seed}"], {}
    for name, mode in {"native": "vector_entry_point", "list": "sync"}.items():
        with tempfile.TemporaryDirectory() as run_dir:
            measure.tfdist("ppo", *flags, *ONE_PROCESS, f"--vectorization_mode={mode}", f"--run_dir={run_dir}")
            lines = measure.read_metrics(Path(run_dir))
            played = tfdist.load_model(run_dir, vectorization_mode="sync").evaluate(Trial(EPISODES))
        solved = next((line["seconds"] for line in lines if line.get("recent_return", 0) >= _SOLVED), None)
        rate = round(lines[-1]["env_steps"] / lines[-1]["seconds"])
        figures[name] = {"rate": rate, "mean_return": played["mean_return"], "seconds_to_475": solved}
    if sb3_python:
        (figures["sb3"],) = measure.script(sb3_python, "ppo_sb3.py", "ppo", *flags)
    return figures | {"times_the_list": round(figures["native"]["rate"] / figures["list"]["rate"], 2)}


def spread_return(act: Callable[[np.ndarray], Sequence[int]]) -> float:
    """An agent's mean return, where `act` gives the actions for all agents' observations."""
    from mpe2 import simple_spread_v4

    game, total = simple_spread_v4.parallel_env(), 0.0
    for seed in range(_FIRST_GAME, _FIRST_GAME + GAMES):
        seen, _ = game.reset(seed=seed)
        while game.agents:
            actions = act(np.array([seen[agent] for agent in game.agents]))
            seen, rewards, *_ = game.step(dict(zip(game.agents, map(int, actions), strict=True)))
            total += statistics.fmean(rewards.values())
    return round(total / GAMES, 2)


def spread(seed: int, sb3_python: str) -> dict[str, Any]:
    """Both learners have the settings of the preset, and so take the same number of agents' steps."""
    import tfdist

    flags, rng = ["--preset=simple_spread", f"--seed={seed}"], np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as run_dir:
        measure.tfdist("ppo", *flags, *ONE_PROCESS, f"--run_dir={run_dir}")
        model = tfdist.load_model(run_dir)
    figures = {
        "tfdist": {"steps": model.checkpoint.step, "mean_return": spread_return(lambda seen: model.act(seen)[0])},
        "random": {"mean_return": spread_return(lambda seen: rng.integers(5, size=len(seen)).tolist())},
    }
    if sb3_python:
        (figures["sb3"],) = measure.script(sb3_python, "batched_sb3.py", *flags)
    return figures


def atari(seed: int, _: str) -> dict[str, Any]:
    """Compares the frames of each row's first game, without no-op starts, and the CPU time of a row's step."""
    from ale_py.vector_env import AtariVectorEnv

    from tfdist.envs.factory import make_env
    from tfdist.envs.settings import EnvSettings

    settings = EnvSettings(atari_protocol=True, noop_max=0, episodic_life=False, clip_rewards=False)
    ours = [make_env("BreakoutNoFrameskip-v4", settings) for _ in range(ATARI_ROWS)]
    theirs = AtariVectorEnv("breakout", ATARI_ROWS, num_threads=1, stack_num=1, noop_max=0, use_fire_reset=False)
    theirs.reset(seed=seed)
    for env in ours:
        env.reset(seed=seed)
    seconds, is_first_game = np.zeros(2), np.ones(ATARI_ROWS, bool)
    counts = dict.fromkeys(["frames", "frames_that_differ", "last_frames", "last_frames_that_differ"], 0)
    for actions in np.random.default_rng(seed).integers(4, size=(ATARI_STEPS, ATARI_ROWS)):
        marks = [time.process_time()]
        frames = theirs.step(actions)[0][:, 0]
        marks.append(time.process_time())
        steps = [env.step(action) for env, action in zip(ours, actions.tolist(), strict=True)]
        for env, (_, _, ended, *_) in zip(ours, steps, strict=True):
            if ended:
                env.reset()
        seconds += np.diff([*marks, time.process_time()])
        for row in np.flatnonzero(is_first_game):
            frame, _, ended, *_ = steps[row]
            kind, is_first_game[row] = "last_frames" if ended else "frames", not ended
            counts[kind] += 1
            counts[f"{kind}_that_differ"] += not np.array_equal(frame, frames[row])
    batch, protocol = (seconds * 1e6 / (ATARI_STEPS * ATARI_ROWS)).round().tolist()
    return counts | {"us_per_step": {"AtariVectorEnv": batch, "atari_protocol": protocol}}


def main() -> None:
    """Runs the parts that are named, for each seed."""
    parts = {"cartpole": cartpole, "spread": spread, "atari": atari}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--sb3_python", default="")
    options = parser.parse_args()
    for part in options.parts:
        for seed in options.seeds:
            measure.keep("batched", f"{part}, seed {seed}", parts[part](seed, options.sb3_python))


if __name__ == "__main__":
    main()
