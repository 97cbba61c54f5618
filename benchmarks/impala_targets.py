"""What `tfdist impala` reaches: with many actors, under a forced lag, on a simulator that sleeps, and on Breakout.

    python benchmarks/impala_targets.py                        # All but Breakout.
    python benchmarks/impala_targets.py breakout --seeds=6

Other flags go to the command. Each case replaces its own entry in results/impala.json. Seeds 1 to 5, and those
above 100, went into choosing the preset.
"""

import argparse
import dataclasses
import os
from typing import Any

import learning
import measure

_CARTPOLE = ["impala", "--preset=cartpole"]
# One process repeats its run exactly, and adds no lag of its own.
_LAGGING = [*_CARTPOLE, "--extra_lag=100", "--num_workers=0", "--num_threads=1"]
LEARNING = {
    **{f"cartpole_{workers}": [*_CARTPOLE, f"--num_workers={workers}"] for workers in (2, 8, 16)},
    "lag": _LAGGING,
    "lag_uncorrected": [*_LAGGING, "--vtrace=False"],
    "breakout": ["impala", "--preset=atari", "--total_steps=2000000"],
}
SLEEPING = {"sleeping": [], "sleeping_one_env": ["--envs_per_worker=1"]}
_SECONDS = 43


def sleeping(flags: list[str]) -> dict[str, Any]:
    """The steps per second of 16 actors and of one, each time beside a learner that does not act."""
    command = ["impala", "--env_name=sleeping:Sleeping-v0", "--nolearner_acts", *flags]
    one, many = (_steady(measure.run([*command, f"--num_workers={n + 1}"], _SECONDS, warmup=5)) for n in (1, 16))
    return {"command": command, "1": one.summary(), "16": many.summary(), "times": round(many.rate / one.rate, 1)}


def _steady(run: measure.Measurement) -> measure.Measurement:
    """Leaves out the last line of metrics. It counts the trajectories that were in progress, and so is too high."""
    if len(run.metrics) < 3:
        return run
    first, last = run.metrics[0], run.metrics[-2]
    rate = (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])
    return dataclasses.replace(run, rate=rate)


def main() -> None:
    """Prints a JSON line for each case, and writes them all."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("cases", nargs="*", help=", ".join([*LEARNING, *SLEEPING]))
    parser.add_argument("--seeds", default="6,7,8,9,10")
    options, flags = parser.parse_known_args()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(measure.HERE.parent), str(measure.HERE)])  # For the simulator.
    for case in options.cases or [case for case in [*LEARNING, *SLEEPING] if case != "breakout"]:
        if case in SLEEPING:
            entry = sleeping([*SLEEPING[case], *flags])
        else:
            argv = [*LEARNING[case], *flags]
            entry = {"command": argv, "runs": [learning.learn(argv, int(seed)) for seed in options.seeds.split(",")]}
        measure.keep("impala", " ".join([case, *flags]), entry)


if __name__ == "__main__":
    main()
