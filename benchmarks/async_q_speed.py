"""Async Q's speed on Breakout-v0 at exploration 0.1, beside the original and Stable-Baselines3's DQN.

    python benchmarks/async_q_speed.py --peer_python=PATH/bin/python

That Python needs stable-baselines3, ale-py, opencv-python-headless and pillow. Run this on an idle machine.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import measure

HERE = Path(__file__).resolve().parent
ORIGINAL_RATE, ORIGINAL_MB = 190, 1500
TASK = ["async_q", "--env_name=Breakout-v0", "--ep_start=0.1", "--ep_end=0.1"]
MAIN = "1 ps, 2 workers"
SHAPES = {
    MAIN: ["--num_workers=2"],
    "1 ps, 1 worker": ["--num_workers=1"],
    "one process, 2 threads": ["--num_workers=0", "--num_threads=2"],
    "the original's protocol": ["--num_workers=2", "--exchange_period=1", "--num_actors=1"],
}
# Its default comes first. The others give it the batching that tfdist's workers have.
PEER_SHAPES = [["--envs=1"], ["--envs=16"], ["--envs=16", "--subprocesses"]]


def run_script(python: str, script: str, *flags: str) -> dict[str, Any]:
    """The JSON that another script of this folder prints."""
    environment = {**os.environ, "PYTHONPATH": str(HERE.parent)}
    done = subprocess.run([python, HERE / script, *flags], env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def emit(name: str, figures: dict[str, Any]) -> None:
    """Prints one line of results."""
    print(json.dumps({"async_q": name, **figures}), flush=True)


def main() -> None:
    """Prints a JSON line for each measurement, and the ratios."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20, help="of each measurement, after its warm-up")
    parser.add_argument("--peer_python", help="without it the peer is left out")
    parser.add_argument("--main_only", action="store_true", help=f"skip the shapes other than {MAIN}")
    options = parser.parse_args()

    yardstick = measure.yardstick()
    runs = {}
    for name in [MAIN] if options.main_only else SHAPES:
        runs[name] = run = measure.run([*TASK, *SHAPES[name]], options.seconds + 10, warmup=10)
        times = measure.times_the_original(run.rate, ORIGINAL_RATE, yardstick)
        emit(name, {**run.summary(), "times_the_original": round(times, 1)})
    cluster = runs[MAIN]
    emit("the original", {"rate": ORIGINAL_RATE, "mb": ORIGINAL_MB, "yardstick_here": round(yardstick)})

    profile = run_script(sys.executable, "async_q_profile.py")
    cpu_ms = {name: round(1000 * cores / cluster.rate, 3) for name, cores in cluster.cpu.items()}
    emit("one worker without a cluster", profile)
    per_worker = cluster.rate / 2
    emit(
        "the cluster",
        {
            "cpu_ms_per_step": cpu_ms,
            "mb_per_second_per_worker": round(per_worker / profile["steps_per_exchange"] * profile["mb_per_exchange"]),
            "workers_per_ps_core_estimate": round(2 / cluster.cpu["ps0"]),
        },
    )

    for flags in PEER_SHAPES if options.peer_python else []:
        peer = run_script(options.peer_python, "async_q_peer.py", *flags, f"--seconds={options.seconds}")
        emit(
            f"Stable-Baselines3 DQN {' '.join(flags)}", {**peer, "tfdist_times": round(cluster.rate / peer["rate"], 2)}
        )


if __name__ == "__main__":
    main()
