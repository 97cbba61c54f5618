"""Kills a random task of a local cluster every 15 seconds while the thought game trains.

    python benchmarks/chaos.py

results/chaos.json gets, for each fault, the time from the kill until the next coordinator has finished an iteration,
and the iterations that had to be done again. Last comes the first iteration that won more than 95% at level 7 or above,
with the kills that came before it.
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from measure import keep, read_metrics

TASKS = ["ps0", "worker0", "worker1", "chief"]


def main() -> None:
    """Runs the experiment."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=150)
    parser.add_argument("--every", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as run_dir:
        flags = ["--num_workers=2", "--train_iters=100000", f"--run_dir={run_dir}"]
        command = [sys.executable, "-m", "tfdist", "thought_game", *flags]
        run = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        log: list[tuple[float, str]] = []
        threading.Thread(target=lambda: [log.append((time.time(), line)) for line in run.stdout], daemon=True).start()
        kills: list[tuple[float, str]] = []
        try:
            while not any(line.startswith("iteration") for _, line in log) and run.poll() is None:
                time.sleep(0.1)
            victims: list[str] = []
            for _ in range(int(options.seconds / options.every)):
                time.sleep(options.every)
                victims = victims or rng.sample(TASKS, len(TASKS))  # Shuffled, so that every kind comes up.
                name = victims.pop()
                for child in run.children():
                    if child.name() == f"tfdist-{name}":
                        child.kill()
                        kills.append((time.time(), name))
            while not has_recovered(log, kills[-1][0]) and run.poll() is None:
                time.sleep(0.1)
        finally:
            run.terminate()
        status, lines = run.wait(), read_metrics(Path(run_dir))
    keep("chaos", "kills", [{"killed": name, **recovery(log, killed)} for killed, name in kills])
    passed = next((line for line in lines if line["difficulty"] >= 7 and line["mean_win_rate_dis"] > 0.95), None)
    steps = [line["step"] for line in lines]
    summary = {"status": status, "one_curve": steps == list(range(len(steps))), "passed_level_7": passed}
    if passed:
        when = max(at for at, line in log if line.startswith(f"iteration {passed['step']}:"))
        summary["kills_before"] = sum(killed < when for killed, _ in kills)
    keep("chaos", "run", summary)


def has_recovered(log: list[tuple[float, str]], killed: float) -> bool:
    """Whether a coordinator has resumed since the kill, and has finished an iteration."""
    since = "".join(line for at, line in log if at > killed)
    return "\niteration" in since.partition("Resuming")[2]


def recovery(log: list[tuple[float, str]], killed: float) -> dict[str, float]:
    """What one kill cost, from the run's output."""
    resumed = next(i for i, (at, line) in enumerate(log) if at > killed and line.startswith("Resuming"))
    iterations = [
        (i, at, int(found[1])) for i, (at, line) in enumerate(log) if (found := re.match(r"iteration (\d+)", line))
    ]
    before = [number for i, _, number in iterations if i < resumed][-1]
    at, after = next((at, number) for i, at, number in iterations if i > resumed)
    return {"seconds_to_recover": round(at - killed, 1), "iterations_lost": before + 1 - after}


if __name__ == "__main__":
    main()
