"""Where a worker's CPU time goes, in milliseconds for each rollout of 20 steps and its update, on one core.

The exchange with the ps is not in it: `unreal_speed.py` gives the CPU time of each task of a cluster.
"""

import argparse
import collections
import functools
import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tfdist.cluster import tensorflow_setup

ENVIRONMENTS = {"maze": {"env_type": "maze"}, "breakout": {"env_type": "gym", "env_name": "Breakout-v0"}}
UNITS = 4


def main() -> None:
    """Prints one JSON line for each environment."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, nargs="+", default=[1, 4], help="of the worker")
    options = parser.parse_args()
    tensorflow_setup.quiet_tensorflow()
    tensorflow_setup.claim_devices(cores=1, gpu=None)
    from tfdist.cluster.replica import Replica
    from tfdist.cluster.worker import WorkerContext
    from tfdist.unreal.config import UnrealConfig
    from tfdist.unreal.environment import Environment
    from tfdist.unreal.learner import Learner
    from tfdist.unreal.trainer import Unreal
    from tfdist.unreal.worker import UnrealWorker

    spent: collections.Counter[str] = collections.Counter()
    parts = {"simulator": (Environment, "step"), "acting": (Learner, "act")}
    parts |= {"gradient": (Learner, "gradient"), "optimiser": (Learner, "apply")}
    for part, (owner, method) in parts.items():
        setattr(owner, method, timed(getattr(owner, method), spent, part))

    for name, flags in ENVIRONMENTS.items():
        for actors in options.actors:
            config = UnrealConfig(**flags, parallel_size=actors, experience_history_size=100, num_actions=4)
            replicas = {group.name: Replica(group) for group in Unreal.groups(config)}
            worker = UnrealWorker(config, WorkerContext(0, 1, replicas, np.random.default_rng(0)))
            while not worker.train(0)["steps"]:
                pass
            spent.clear()
            began = time.process_time()
            steps = sum(worker.train(0)["steps"] for _ in range(UNITS))
            total = time.process_time() - began
            worker.close()
            line = {"environment": name, "actors": actors, "steps_per_cpu_second": round(steps / total)}
            line["ceiling"] = round(steps / spent.total())
            spent["replay and the rest"] = total - spent.total()
            print(json.dumps(line | {part: round(20_000 * seconds / steps, 1) for part, seconds in spent.items()}))


def timed(function: Callable[..., Any], spent: collections.Counter[str], part: str) -> Callable[..., Any]:
    """`function`, adding its CPU time to `spent[part]`."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        began = time.process_time()
        result = function(*arguments, **keywords)
        spent[part] += time.process_time() - began
        return result

    return wrapper


if __name__ == "__main__":
    main()
