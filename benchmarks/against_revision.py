"""This checkout's speed beside an earlier revision's, measured in turns. Use an idle machine.

    python benchmarks/against_revision.py 68f799e

Both versions of a case stay alive, and have the machine for half a second each in turn, while the other's processes are
stopped. So a change in the machine's own speed, which can be a fifth from one minute to the next, falls on both alike.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import async_q_speed
import dl2_speed
import measure
import ppo_speed
import thought_game_speed

# The originals' arithmetic is named, so that both revisions do the same work whatever their defaults are.
TWO = ["--num_workers=2", "--nocorrected"]
UNREAL = ["unreal", "--parallel_size=2", "--experience_history_size=300", *TWO]
ENDLESS = "--total_steps=10000000"
CASES = {
    "thought_game": [*thought_game_speed.TASK, *TWO],
    "async_q": [*async_q_speed.TASK, *TWO],
    "pqn": ["async_q", "--preset=cartpole_pqn", "--max_step=10000000", *TWO],
    "unreal_maze": [*UNREAL, "--preset=maze"],
    "unreal_breakout": [*UNREAL, "--env_type=gym", "--env_name=Breakout-v0"],
    "dl2": [*dl2_speed.TASK, *dl2_speed.TWO],
    "ppo": [*ppo_speed.TASK, *ppo_speed.SHAPES["one process"], ENDLESS],
    "ppo_atari": ["ppo", "--preset=atari", "--num_workers=2"],
    "a3c": ["a3c", "--preset=cartpole", "--num_workers=2", ENDLESS],
}
_TURN_SECONDS, _POLL_SECONDS, _WARMUP_SECONDS = 0.5, 0.05, 5.0


class Run(contextlib.ExitStack):
    """A command of the package in `source`, which runs only during its turns.

    Attributes:
        seconds: Of all its turns so far.
        points: For each line of metrics, the `seconds` by then, and the environment steps.
    """

    def __init__(self, source: Path, argv: list[str]) -> None:
        super().__init__()
        self.points: list[tuple[float, int]] = []
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.seconds, self._size = 0.0, 0
        command = [sys.executable, "-m", "tfdist", *argv, f"--run_dir={self._folder / 'run'}"]
        log = self.enter_context((self._folder / "log").open("w"))
        environment = os.environ | {"PYTHONPATH": str(source)}
        self._process = self.enter_context(
            subprocess.Popen(command, cwd=source, env=environment, stdout=log, stderr=log, start_new_session=True)
        )
        self.callback(self._process.kill)  # Its tasks follow it.

    def take_turn(self) -> None:
        if self._process.poll() is not None:
            raise RuntimeError(f"the run has ended:\n{(self._folder / 'log').read_text()}")
        began, metrics = time.monotonic(), self._folder / "run" / "metrics.jsonl"
        os.killpg(self._process.pid, signal.SIGCONT)
        while time.monotonic() - began < _TURN_SECONDS:
            time.sleep(_POLL_SECONDS)
            if metrics.exists() and (size := metrics.stat().st_size) > self._size:
                self._size, now = size, self.seconds + time.monotonic() - began
                self.points += [(now, line["env_steps"]) for line in measure.read_metrics(metrics.parent)[-1:]]
        os.killpg(self._process.pid, signal.SIGSTOP)
        self.seconds += time.monotonic() - began

    def span(self, since: float) -> tuple[float, int]:
        """The seconds and the steps from the first line after `since` to the last."""
        points = [point for point in self.points if point[0] >= since] or [(0, 0)]
        return points[-1][0] - points[0][0], points[-1][1] - points[0][1]


def compare(sources: dict[str, Path], case: str, seconds: float) -> dict[str, Any]:
    """The rates of both revisions, and their ratio."""
    with contextlib.ExitStack() as stack:
        runs = {}
        for name, source in sources.items():
            runs[name] = run = stack.enter_context(Run(source, CASES[case]))
            while not run.points:
                run.take_turn()
        since = {name: run.seconds + _WARMUP_SECONDS for name, run in runs.items()}
        while min(run.span(since[name])[0] for name, run in runs.items()) < seconds:
            for run in runs.values():
                run.take_turn()
    spans = {name: run.span(since[name]) for name, run in runs.items()}
    rates = {name: round(steps / elapsed) for name, (elapsed, steps) in spans.items()}
    return {"rates": rates, "ratio": round(rates["new"] / rates["old"], 3)}


def main() -> None:
    """Prints a JSON line for each case."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("revision")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=25, help="of each measurement, after its warm-up")
    options = parser.parse_args()
    checkout = measure.HERE.parent
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", options.revision, "tfdist", "flags"], cwd=checkout)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        for case in options.cases:
            figures = compare({"old": Path(old), "new": checkout}, case, options.seconds)
            measure.emit(case, f"against {options.revision}", figures)


if __name__ == "__main__":
    main()
