"""What `tfdist ppo --preset=mujoco` reaches in a million steps, and its speed beside Stable-Baselines3.

    python benchmarks/ppo_mujoco.py --sb3_python=PATH/bin/python
    python benchmarks/ppo_mujoco.py --seeds=100,101,102 --results=/tmp/wide.json --hidden_sizes=256,256

Other flags go to `tfdist ppo`. Each run takes one thread, so that a seed fixes it, and the runs share out the cores.
The speed is measured afterwards, in turns and with the same settings for both: of the plain command, which has a worker
for each core, and of one process.
"""

import argparse
import json
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import measure
from measure import tfdist

TARGETS = {"Hopper-v5": 2700, "Walker2d-v5": 3600, "HalfCheetah-v5": 5000}
TASK = ["ppo", "--preset=mujoco"]
ALONE = ["--num_workers=0", "--num_threads=1"]
EPISODES = 20


def learn(env_name: str, seed: int, flags: list[str]) -> dict[str, Any]:
    """`mean_return` is of the last weights' most likely actions; `recent_return` of the last 100 training episodes."""
    with tempfile.TemporaryDirectory() as run_dir:
        tfdist(*TASK, *ALONE, f"--env_name={env_name}", f"--seed={seed}", f"--run_dir={run_dir}", *flags)
        played = json.loads(tfdist("evaluate", run_dir, f"--episodes={EPISODES}", f"--seed={seed}", "--json"))
        last = measure.read_metrics(Path(run_dir))[-1]
    run = {"env_name": env_name, "seed": seed, "steps": last["step"], "mean_return": round(played["mean_return"])}
    print(json.dumps(run := run | {"recent_return": round(last["recent_return"])}), flush=True)
    return run


def speed(env_name: str, options: argparse.Namespace, flags: list[str]) -> dict[str, Any]:
    """Steps per second, without start-up and the first iteration."""
    task = [*TASK, f"--env_name={env_name}", *flags]
    peer, rates = ["ppo_sb3.py", *task, f"--max_seconds={options.seconds}"], {}
    for ours, shape, theirs, way in [
        ("alone", ALONE, "sb3", []),
        ("plain", [], "sb3_subprocesses", ["--subprocesses"]),
    ]:
        rates[ours] = round(measure.run([*task, *shape], options.seconds, warmup=1e-6).rate)
        rates[theirs] = list(measure.script(options.sb3_python, *peer, *way))[-1]["rate"]
    return rates | {"times_sb3": round(rates["plain"] / max(rates["sb3"], rates["sb3_subprocesses"]), 2)}


def main() -> None:
    """Prints a JSON line for each run and each task, and writes them all."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--tasks", default=",".join(TARGETS))
    parser.add_argument("--seeds", default="1,2,3", help="or none, for the speed alone")
    parser.add_argument("--sb3_python", help="has stable-baselines3, mujoco and absl-py")
    parser.add_argument("--seconds", type=float, default=30, help="of each timing")
    parser.add_argument("--results", type=Path, default=measure.HERE / "results" / "ppo_mujoco.json")
    options, flags = parser.parse_known_args()
    tasks, cores = options.tasks.split(","), sorted(os.sched_getaffinity(0))
    seeds = [] if options.seeds == "none" else options.seeds.split(",")
    with ThreadPoolExecutor(len(cores)) as pool:
        started = {task: [pool.submit(learn, task, int(seed), flags) for seed in seeds] for task in tasks}
    for task in tasks:
        figures = measure.recorded(options.results).get(task, {})
        if runs := [run.result() for run in started[task]]:
            median = statistics.median(run["mean_return"] for run in runs)
            figures |= {"flags": flags, "runs": runs, "median": median, "target": TARGETS.get(task)}
        if options.sb3_python:
            figures["speed"] = speed(task, options, flags)
        print(json.dumps({task: figures}), flush=True)
        measure.record(options.results, task, figures)


if __name__ == "__main__":
    main()
