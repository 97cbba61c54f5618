"""Trains for 20 minutes on a local cluster and reports whether any task's memory grows.

    python benchmarks/soak.py thought_game --train_iters=100000

The figure is anonymous memory, which unlike the proportional set size does not move with other programs. A task's heap
grows between two trims, by as much as the machine's load makes it, so a leak shows best in the lowest samples.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from measure import keep, read_metrics


def anonymous_mb(process: psutil.Process) -> float:
    """Resident memory that no file backs."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def main() -> None:
    """Records each task's median and lowest MB in each quarter of the run; the first quarter is the warm-up."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--run_dir", help="to keep the run")
    options, argv = parser.parse_known_args()
    samples: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        run_dir = options.run_dir or scratch
        flags = ["--num_workers=2", f"--run_dir={run_dir}", f"--max_seconds={60 * options.minutes}"]
        run = psutil.Popen([sys.executable, "-m", "tfdist", *argv, *flags], stdout=subprocess.DEVNULL)
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                for process in [run, *run.children()]:
                    name = "launcher" if process is run else process.name().removeprefix("tfdist-")
                    samples.setdefault(name, []).append(anonymous_mb(process))
            time.sleep(min(1, options.minutes * 3))
        last = read_metrics(Path(run_dir))[-1]
    quarters = {name: np.array_split(values, 4) for name, values in samples.items() if len(values) >= 4}
    memory = {
        key: {name: [round(float(summary(part))) for part in parts] for name, parts in quarters.items()}
        for key, summary in (("mb_by_quarter", np.median), ("lowest_mb_by_quarter", np.min))
    }
    progress = {key: last[key] for key in ("step", "env_steps", "seconds")}
    keep("soak", " ".join(argv), {"status": run.returncode, **progress, **memory})


if __name__ == "__main__":
    main()
