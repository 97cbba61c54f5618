"""This checkout's speed beside an earlier revision's, measured in turns. Use an idle machine.

    python benchmarks/against_revision.py 8343f4d

Each case runs as old, new, new, old and so on, so that a drift in the machine's speed falls on both alike. The figures
are medians, and go to results/against_revision.json.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import async_q_speed
import dl2_speed
import measure
import ppo_speed
import thought_game_speed

UNREAL = ["unreal", "--parallel_size=2", "--num_workers=2", "--experience_history_size=300"]
# The command, and the seconds of its warm-up.
CASES = {
    "thought_game": ([*thought_game_speed.TASK, "--num_workers=2"], 2),
    "async_q": ([*async_q_speed.TASK, "--num_workers=2"], 5),
    "unreal_maze": ([*UNREAL, "--env_type=maze"], 3),
    "unreal_breakout": ([*UNREAL, "--env_type=gym", "--env_name=Breakout-v0"], 5),
    "dl2": ([*dl2_speed.TASK, *dl2_speed.TWO], 5),
    "ppo": ([*ppo_speed.TASK, *ppo_speed.SHAPES["one process"], "--total_steps=10000000"], 1),
}


def run_in(source: Path, case: str, seconds: float) -> measure.Measurement:
    """Runs a case with the package that is in `source`."""
    argv, warmup = CASES[case]
    with contextlib.chdir(source), mock.patch.dict(os.environ, PYTHONPATH=str(source)):
        return measure.run(argv, seconds + warmup, warmup=warmup)


def compare(sources: dict[str, Path], case: str, turns: int, seconds: float) -> dict[str, Any]:
    """The rates and start-up times of both revisions, and the ratio of the rates."""
    runs: dict[str, list[measure.Measurement]] = {name: [] for name in sources}
    for turn in range(turns):
        for name in reversed(sources) if turn % 2 else sources:
            runs[name].append(run_in(sources[name], case, seconds))
    rates = {name: [round(run.rate) for run in runs[name]] for name in sources}
    return {
        "rates": rates,
        "startup": {name: round(statistics.median(run.startup for run in runs[name]), 1) for name in sources},
        "ratio": round(statistics.median(rates["new"]) / statistics.median(rates["old"]), 3),
    }


def main() -> None:
    """Prints a JSON line for each case, and updates its entry in the results."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("revision")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=12, help="of each measurement, after its warm-up")
    options = parser.parse_args()
    checkout = measure.HERE.parent
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", options.revision, "tfdist", "flags"], cwd=checkout)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        for case in options.cases:
            figures = compare({"old": Path(old), "new": checkout}, case, options.turns, options.seconds)
            measure.keep("against_revision", case, {"revision": options.revision, **figures})


if __name__ == "__main__":
    main()
