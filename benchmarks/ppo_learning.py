"""What the presets of `tfdist ppo` reach, over several seeds.

    python benchmarks/ppo_learning.py --seeds=5 cartpole acrobot pendulum

Other flags go to `tfdist ppo`. The runs take one thread of this process, so that a seed fixes each.
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import Any

from measure import read_metrics

from tfdist import cli

TARGETS = {"cartpole": 475, "acrobot": -100, "pendulum": -250}
EPISODES = 100


def tfdist(*argv: str) -> str:
    """What a command prints."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.run(argv)
    if status:
        raise SystemExit(err.getvalue())
    return out.getvalue()


def learn(preset: str, seed: int, flags: list[str]) -> dict[str, Any]:
    """One run's figures. `recent_return` is the mean of the last 100 training episodes, with sampled actions."""
    with tempfile.TemporaryDirectory() as run_dir:
        run = [f"--preset={preset}", "--num_workers=0", "--num_threads=1", *flags]
        tfdist("ppo", *run, f"--seed={seed}", f"--run_dir={run_dir}")
        played = json.loads(tfdist("evaluate", run_dir, f"--episodes={EPISODES}", f"--seed={seed}", "--json"))
        lines = read_metrics(Path(run_dir))
    reached = (
        line["step"] for line in lines if line["episodes"] >= EPISODES and line["recent_return"] >= TARGETS[preset]
    )
    return {
        "preset": preset,
        "seed": seed,
        "steps": lines[-1]["step"],
        "target_at": next(reached, None),
        "recent_return": round(lines[-1]["recent_return"], 1),
        "mean_return": round(played["mean_return"], 1),
    }


def main() -> None:
    """Prints a JSON line for each run."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("presets", nargs="+", choices=TARGETS)
    parser.add_argument("--seeds", type=int, default=5)
    options, flags = parser.parse_known_args()
    for preset in options.presets:
        for seed in range(1, options.seeds + 1):
            print(json.dumps(learn(preset, seed, flags)), flush=True)


if __name__ == "__main__":
    main()
