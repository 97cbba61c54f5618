"""Trains DL2 and compares it with the baselines, on 10 traces that play no part in training or validation.

    python benchmarks/dl2_learning.py --speed_file=config_speed.txt [EXPERIMENT ...]

Each run has an entry in results/dl2_learning.json. One agent trains, so a seed fixes the result. Without a speed file,
the experiments on measured speeds are left out.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import measure

from tfdist import cli

TEST_SEED = 9973
TUNED = ["--preset=tuned"]
# The authors' experiments imitate DRF for 200 steps, and then take 6,000 of RL.
AFTER_DRF = ["--preset=original", "--training_mode=SL+RL", "--tot_num_steps=6200"]
FROM_SCRATCH = ["--preset=original", "--tot_num_steps=30000", "--val_interval=1000", "--val_dataset=3"]


class Experiment(NamedTuple):
    """A recipe on one simulator."""

    size: str
    measured: bool
    recipe: list[str]


EXPERIMENTS = {
    "plain": Experiment("large", False, []),
    "small": Experiment("small", True, TUNED),
    "small_builtin": Experiment("small", False, TUNED),
    "large": Experiment("large", True, TUNED),
    "no_imitation": Experiment("small", True, [*TUNED, "--training_mode=RL", "--tot_num_steps=9500"]),
    "original": Experiment("small", True, AFTER_DRF),
    "original_corrected": Experiment("small", True, [*AFTER_DRF, "--corrected"]),
    "scratch": Experiment("large", False, FROM_SCRATCH),
    "scratch_corrected": Experiment("large", False, [*FROM_SCRATCH, "--corrected"]),
}


def tfdist(*argv: str) -> str:
    """Runs a command in this process, and returns its results."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        if status := cli.run(argv):
            raise SystemExit(status)
    return out.getvalue()


def jcts(simulator: list[str], checkpoint: Path) -> dict[str, float]:
    """Each scheduler's mean JCT."""
    table = tfdist("dl2_compare", *simulator, f"--checkpoint={checkpoint}", f"--seed={TEST_SEED}", "--json")
    return {name: round(figures["jct"], 2) for name, figures in json.loads(table).items()}


def run(experiment: Experiment, seed: int, speed_file: str, run_dir: Path) -> dict[str, object]:
    """Trains, then tests the best checkpoint, the last of imitation, and the last of all."""
    speeds = [f"--speed_file={speed_file}"] if experiment.measured else []
    simulator = [f"--preset={experiment.size}", *speeds]
    began = time.process_time()
    tfdist("dl2", *simulator, *experiment.recipe, f"--seed={seed}", "--num_workers=0", f"--run_dir={run_dir}")
    figures: dict[str, object] = {"cpu_seconds": round(time.process_time() - began)}
    figures |= jcts(simulator, run_dir)
    for name, mode in (("after_imitation", "sl"), ("last", "rl")):
        if saved := list(run_dir.glob(f"policy_{mode}_*.index")):
            figures[name] = jcts(simulator, max(saved, key=lambda path: path.stat().st_mtime))["DL2"]
    if "--preset=original" in experiment.recipe:
        lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
        figures["validations"] = {line["step"]: round(line["val_jct"], 1) for line in lines if "val_jct" in line}
    if experiment.size == "small" and experiment.recipe == TUNED:
        figures["on_large"] = jcts(["--preset=large", *speeds], run_dir)
    return figures


def main() -> None:
    """Runs the experiments that are named, or all."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiments", nargs="*", metavar="EXPERIMENT", help=", ".join(EXPERIMENTS))
    parser.add_argument("--speed_file", help="the original's config_speed.txt")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.experiments or EXPERIMENTS:
            for seed in options.seeds if options.speed_file or not EXPERIMENTS[name].measured else []:
                figures = run(
                    EXPERIMENTS[name], seed, options.speed_file, Path(options.keep or scratch, f"{name}_{seed}")
                )
                measure.keep("dl2_learning", f"{name}, seed {seed}", figures)


if __name__ == "__main__":
    main()
