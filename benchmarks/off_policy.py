"""What `tfdist dqn` and `tfdist sac` reach, how fast SAC is, and what a replay costs.

    python benchmarks/off_policy.py cartpole lunar_lander pendulum
    python benchmarks/off_policy.py pong half_cheetah half_cheetah_long
    python benchmarks/off_policy.py speed --sb3_python=PATH/bin/python
    python benchmarks/off_policy.py slow slow_killed --env_name=my_arm:Arm --seeds=1
    python benchmarks/off_policy.py replay

`slow` trains SAC with 16 steps in flight on a simulator that waits, and `slow_killed` also kills its learner halfway.
Other flags go to the command. Each case replaces its own entry in results/off_policy.json. The defaults were chosen on
seeds above 100.
"""

import argparse
import collections
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import learning
import measure
import numpy as np
import psutil

# The command, the mean return that counts as solved, and on how many seeds it is run.
SCORES = {
    "cartpole": (["dqn", "--preset=cartpole"], 475, 5),
    "lunar_lander": (["dqn", "--preset=lunar_lander"], 200, 5),
    "pong": (["dqn", "--preset=atari"], 18, 3),
    "pendulum": (["sac", "--preset=pendulum"], -200, 5),
    "half_cheetah": (["sac", "--preset=mujoco", "--total_steps=100000"], 5500, 3),
    "half_cheetah_long": (["sac", "--preset=mujoco", "--total_steps=300000"], 8600, 3),
}
SLOW = ["sac", "--env_threads=16", "--num_workers=2"]
SLOW_STEPS, SLOW_EPISODES, REPLAY_STEPS, SPEED_WARM_UP = 20_000, 100, 100_000, 1000


def scores(case: str, seeds: list[int], flags: list[str]) -> dict[str, Any]:
    """The plain command on each seed."""
    argv, target, count = SCORES[case]
    runs = []
    for seed in seeds[:count]:
        runs.append(learning.learn([*argv, *flags], seed))
        measure.emit(case, " ".join(flags), runs[-1])
    returns = [run["mean_return"] for run in runs]
    solved = sum(score >= target for score in returns)
    return {"target": target, "solved": solved, "median": statistics.median(returns), "runs": runs}


def slow(seed: int, kill: bool, flags: list[str]) -> dict[str, Any]:
    """`seconds` are by the clock, with the start-up and any recovery."""
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        run_dir, killed_at, began = Path(scratch, "run"), None, time.monotonic()
        argv = [*SLOW, f"--total_steps={SLOW_STEPS}", f"--seed={seed}", f"--run_dir={run_dir}", *flags]
        run = psutil.Popen([sys.executable, "-m", "tfdist", *argv], cwd=measure.HERE, stdout=log, stderr=log)
        try:
            while run.poll() is None:
                saved = [int(path.stem.rpartition("-")[2]) for path in run_dir.glob("replay-*/*.npz")]
                if kill and killed_at is None and max(saved, default=0) >= SLOW_STEPS // 2:
                    next(child for child in run.children() if child.name() == "tfdist-worker0").kill()
                    killed_at = max(saved)
                time.sleep(0.1)
        finally:
            if run.poll() is None:
                run.terminate()
        seconds, output = round(time.monotonic() - began), Path(log.name).read_text()
        if run.wait():
            raise RuntimeError(f"tfdist {' '.join(argv)} failed:\n{output}")
        played = json.loads(measure.tfdist("evaluate", str(run_dir), f"--episodes={SLOW_EPISODES}", "--json"))
        steps = measure.read_metrics(run_dir)[-1]["step"]
    said = [line for line in output.splitlines() if "Resuming" in line or "replay is restored" in line]
    return {
        **{"seed": seed, "steps": steps, "seconds": seconds, "killed_at": killed_at},
        **{key: round(played[key], 2) for key in ("mean_return", "success_rate") if key in played},
        "recovery": [line.rpartition(" at ")[2] for line in said],
    }


def speed(options: argparse.Namespace, flags: list[str]) -> dict[str, Any]:
    """Steps per second with an update for each, without start-up, the random steps and compiling."""
    task = ["sac", "--preset=mujoco", f"--learning_starts={SPEED_WARM_UP}", *flags]
    rates = collections.defaultdict(list)
    for _ in range(options.turns):
        rates["tfdist"].append(round(measure.run(task, options.seconds + 10, warmup=10).rate))
        for threads in (1, 2) if options.sb3_python else ():
            peer = ["sac_sb3.py", str(threads), *task[1:], f"--max_seconds={options.seconds}"]
            rates[f"sb3_threads_{threads}"].append(list(measure.script(options.sb3_python, *peer))[-1]["rate"])
    return rates


def replay() -> dict[str, Any]:
    """Fills the replay of `--preset=atari`, scaled down, with random play of Pong, and times what a learner does."""
    from tfdist.dqn.config import DQNConfig
    from tfdist.rl import Collector, Decision, EnvList
    from tfdist.rl.agent.environment import make_environment
    from tfdist.rl.replay import Packer, Replay

    rng, config = np.random.default_rng(0), DQNConfig(env_name="PongNoFrameskip-v4", atari_protocol=True)
    envs = EnvList([make_environment(config) for _ in range(8)], range(8))
    collector, packer = Collector(envs, lambda seen: Decision(rng.integers(6, size=len(seen.rows)))), Packer(4)
    process, frames = psutil.Process(), np.dtype((np.uint8, (84, 84, 4)))
    played = [packer(collector.collect(16)) for _ in range(min(REPLAY_STEPS // 128, 60))]
    before, began = process.memory_info().rss, time.process_time()
    buffer = Replay(REPLAY_STEPS, 3, priority_exponent=0.5, stack=4, observation=frames)
    while buffer.added < 1.2 * REPLAY_STEPS:  # Each round is in other shades, so that its frames count as new.
        shade = np.uint8(buffer.added // (128 * len(played)))
        for steps in played:
            buffer.extend(steps | {"frames": steps["frames"] + shade})
    filled, size = time.process_time(), process.memory_info().rss - before
    for _ in range(200):
        buffer.prioritise(buffer.sample(32, rng)["places"], rng.random(32))
    return {
        "steps": len(buffer),
        "mb": round(size / 1e6),
        "us_to_add_a_step": round(1e6 * (filled - began) / buffer.added),
        "ms_to_sample_32": round(1000 * (time.process_time() - filled) / 200, 2),
    }


def main() -> None:
    """Prints a JSON line for each case, and writes them all."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("cases", nargs="+", choices=[*SCORES, "slow", "slow_killed", "speed", "replay"])
    parser.add_argument("--seeds", default="1,2,3,4,5")
    parser.add_argument("--sb3_python", help="has stable-baselines3, mujoco, absl-py and psutil")
    parser.add_argument("--seconds", type=float, default=30, help="of each timing")
    parser.add_argument("--turns", type=int, default=3, help="how often each is timed")
    options, flags = parser.parse_known_args()
    seeds = list(map(int, options.seeds.split(",")))
    for case in options.cases:
        if case in SCORES:
            entry = scores(case, seeds, flags)
        elif case.startswith("slow"):
            entry = {"runs": [slow(seed, case == "slow_killed", flags) for seed in seeds]}
        else:
            entry = speed(options, flags) if case == "speed" else replay()
        measure.keep("off_policy", case, {"flags": flags, **entry})


if __name__ == "__main__":
    main()
