"""The thought game's speed, updates included, beside the original's; and where a worker's CPU time goes."""

import argparse
import collections
import json
import time
from collections.abc import Callable
from typing import Any

import measure
import numpy as np

from tfdist.cluster.tensorflow_setup import claim_devices, quiet_tensorflow

ORIGINAL_RATE = 590
TASK = ["thought_game", "--train_iters=100000"]
SHAPES = {
    "1 ps, 2 workers": ["--num_workers=2"],
    "1 ps, 1 worker": ["--num_workers=1"],
    "one process, 2 threads": ["--num_workers=0", "--num_threads=2"],
    "2 workers, --exchange_period=50": ["--num_workers=2", "--exchange_period=50"],
}
# Forwards, every weight's gradient, and every layer's but the input's.
MULTIPLY_ADDS_PER_SAMPLE = 3 * (20 * 64 + 64 * 64 + 64 * 11) - 20 * 64


def profile() -> dict[str, Any]:
    """CPU microseconds for each game step, over one iteration on one core."""
    quiet_tensorflow()
    claim_devices(cores=1, gpu=None)
    from tfdist import WorkerContext
    from tfdist.cluster.replica import Replica
    from tfdist.envs.thought_game.games import Games
    from tfdist.ppo.thought_game import ThoughtGame
    from tfdist.ppo.worker import minibatch_steps

    config = ThoughtGame.config_class()
    replicas = {group.name: Replica(group) for group in ThoughtGame.groups(config)}
    worker = ThoughtGame.worker_class(config, WorkerContext(0, 1, replicas, np.random.default_rng(0)))
    shares = [{"games": 50, "seed": i} for i in range(10)]
    worker.collect(shares, 1)
    spent: dict[str, float] = collections.defaultdict(float)
    for owner, name in [(Games, "step"), (worker, "predict"), (worker, "collect"), (worker, "update")]:
        setattr(owner, name, timed(getattr(owner, name), spent, name))
    samples = [share["samples"] for share in worker.collect(shares, 1)]
    rates = [np.full(minibatch_steps(len(share["actions"]), config), 1e-4) for share in samples]
    worker.update([{"samples": share, "rates": rate, "seed": 0} for share, rate in zip(samples, rates, strict=True)])

    steps = sum(len(share["actions"]) for share in samples)
    passes = sum(map(len, rates)) * config.batch_size
    seconds = {
        "simulator": spent["step"],
        "acting": spent["predict"],
        "sampling_and_advantages": spent["collect"] - spent["step"] - spent["predict"],
        "learning": spent["update"],
        "arithmetic_alone": passes * MULTIPLY_ADDS_PER_SAMPLE / measure.multiply_adds_per_second(),
    }
    ceiling = steps / (seconds["simulator"] + seconds["arithmetic_alone"])
    return {
        "us_per_step": {k: round(1e6 * v / steps, 2) for k, v in seconds.items()},
        "ceiling_per_core": round(ceiling),
    }


def timed(function: Callable[..., Any], spent: dict[str, float], name: str) -> Callable[..., Any]:
    """`function`, adding its CPU time to `spent[name]`."""

    def wrapper(*arguments: Any) -> Any:
        began = time.process_time()
        result = function(*arguments)
        spent[name] += time.process_time() - began
        return result

    return wrapper


def main() -> None:
    """Prints a JSON line for each shape of cluster, then the profile."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--main_only", action="store_true", help="only the first shape")
    options = parser.parse_args()
    yardstick = measure.yardstick()
    for name, flags in list(SHAPES.items())[: 1 if options.main_only else None]:
        run = measure.run([*TASK, *flags], options.seconds, warmup=2)
        times = round(measure.times_the_original(run.rate, ORIGINAL_RATE, yardstick))
        line = {"thought_game": name, **run.summary(), "times_the_original": times, "yardstick": round(yardstick)}
        print(json.dumps(line), flush=True)
    print(json.dumps({"thought_game": "one worker without a cluster", **profile()}))


if __name__ == "__main__":
    main()
