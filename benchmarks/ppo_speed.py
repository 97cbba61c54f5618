"""`tfdist ppo` on CartPole beside its peers, with equal settings. Run this on an idle machine.

    python benchmarks/ppo_speed.py --sb3_python=PATH/bin/python

A peer whose Python is not given is left out; ppo_sb3.py and ppo_sample_factory.py say what each needs.
Other flags go to `tfdist ppo` and to the peers. Rates leave out start-up and the first iteration.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import measure

HERE = Path(__file__).resolve().parent
SHAPES = {
    "one process": ["--num_workers=0", "--num_threads=1"],
    "1 ps, 1 worker": ["--num_workers=1"],
    "1 ps, 2 workers": ["--num_workers=2"],
}
_NO_TIME_LIMIT = 86_400


def last_line(*command: str | Path) -> dict[str, Any]:
    """The JSON that a command ends with."""
    environment = {**os.environ, "PYTHONPATH": str(HERE.parent)}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def ours(flags: list[str]) -> dict[str, Any]:
    """A whole run. `recent_return` is the mean of its last 100 episodes, as the peers report it."""
    with tempfile.TemporaryDirectory() as run_dir:
        run = measure.run(["ppo", *flags], _NO_TIME_LIMIT, warmup=1e-6, run_dir=Path(run_dir))
    last = run.metrics[-1]
    return {**run.summary(), "steps": last["step"], "recent_return": round(last["recent_return"], 1)}


def main() -> None:
    """Prints one JSON line, with each peer's rate also as the factor by which each of our shapes is faster."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--sb3_python")
    parser.add_argument("--sample_factory_python")
    parser.add_argument("--peer_seconds", type=float, default=8, help="that Sample Factory is timed for, in each mode")
    options, flags = parser.parse_known_args()
    flags = ["--preset=cartpole", *flags]
    sample_factory = [HERE / "ppo_sample_factory.py", *flags, f"--max_seconds={options.peer_seconds}"]
    peers = {
        "Stable-Baselines3": (options.sb3_python, [HERE / "ppo_sb3.py", "ppo", *flags]),
        "Sample Factory, serial": (options.sample_factory_python, sample_factory),
        "Sample Factory, asynchronous": (options.sample_factory_python, [*sample_factory, "--asynchronous"]),
    }

    results = {}
    for name, shape in SHAPES.items():
        results[name] = ours([*flags, *shape])
        print(name, results[name], file=sys.stderr)
    for name, (python, arguments) in peers.items():
        if python:
            peer = last_line(python, *arguments)
            results[name] = {**peer, "tfdist_times": {s: round(results[s]["rate"] / peer["rate"], 2) for s in SHAPES}}
            print(name, results[name], file=sys.stderr)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
