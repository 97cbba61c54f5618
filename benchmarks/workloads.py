"""The general cluster's figures on the public workloads, and what a large trace costs.

    python benchmarks/workloads.py DATA

DATA holds eval/load-*/, throughputs.csv, reference.json and public/philly.csv. The results go to
benchmarks/results/workloads.json.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).resolve().parent / "results" / "workloads.json"
LOADS = ("load-0.5", "load-1.0", "load-2.0")


def compare(*flags: str, cache: str) -> tuple[dict[str, Any], dict[str, float]]:
    """The figures of one `dl2_compare` in a process of its own, and its cost. numba compiles into `cache`."""
    argv = [sys.executable, "-m", "tfdist", "dl2_compare", *flags, "--json"]
    began = time.monotonic()
    with subprocess.Popen(argv, stdout=subprocess.PIPE, env=os.environ | {"NUMBA_CACHE_DIR": cache}) as process:
        figures = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    cost = {"cpu_seconds": usage.ru_utime + usage.ru_stime, "wall_seconds": time.monotonic() - began}
    return figures, {name: round(value, 1) for name, value in cost.items()} | {"mb": usage.ru_maxrss // 1024}


def evaluation(data: Path, cache: str) -> dict[str, Any]:
    """Every metric at each load, and the largest relative difference of a mean JCT from the reference's."""
    expected = json.loads((data / "reference.json").read_text())["general_model"]["eval"]
    figures = {
        load: compare(f"--workload={data}/eval/{load}", f"--throughputs={data}/throughputs.csv", cache=cache)[0]
        for load in LOADS
    }
    differences = [
        abs(row["mean_jct"] / expected[load][name]["all"]["mean_jct"] - 1)
        for load in LOADS
        for name, row in figures[load].items()
    ]
    return {"figures": figures, "largest_difference": max(differences)}


def philly(data: Path, folder: str) -> list[dict[str, Any]]:
    """The rigid schedulers on the whole trace, first with nothing compiled, and on ten copies of it."""
    once, tenfold = data / "public" / "philly.csv", Path(folder, "tenfold.csv")
    header, *rows = once.read_text().split("\n")
    tenfold.write_text("\n".join([header, *rows * 10]))
    runs = []
    for path, nodes in [(once, 32), (once, 32), (once, 512), (tenfold, 32)]:
        figures, cost = compare(f"--workload={path}", f"--nodes={nodes}", cache=folder)
        jcts = {name: round(row["mean_jct"]) for name, row in figures.items()}
        runs.append({"file": path.name, "gpus": 4 * nodes, "compiles": not runs, **cost, "mean_jct": jcts})
    return runs


def main() -> None:
    """Measures, and writes the results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as folder:
        results = {"philly": philly(data, folder), "eval": evaluation(data, folder)}
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
