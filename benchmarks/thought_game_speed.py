"""The thought game's speed, updates included, beside the original's; and where a worker's CPU time goes."""

from typing import Any

import measure
import numpy as np
import profiling

ORIGINAL_RATE = 590
TASK = ["thought_game", "--train_iters=100000"]
SHAPES = {
    "1 ps, 2 workers": ["--num_workers=2"],
    "1 ps, 1 worker": ["--num_workers=1"],
    "one process, 2 threads": ["--num_workers=0", "--num_threads=2"],
}
PROFILED = 10  # Shares of 50 games, which make one iteration.
# Forwards, every weight's gradient, and every layer's but the input's.
MULTIPLY_ADDS_PER_SAMPLE = 3 * (20 * 64 + 64 * 64 + 64 * 11) - 20 * 64


def profile() -> dict[str, Any]:
    """CPU microseconds for each game step, over one iteration on one core."""
    profiling.use_one_core()
    from tfdist.envs.thought_game.games import Games
    from tfdist.thought_sc2.thought_game import ThoughtGame
    from tfdist.thought_sc2.worker import minibatch_steps

    worker = profiling.lone_worker(ThoughtGame)
    config = worker.config
    shares = [{"games": 50, "seed": i} for i in range(PROFILED)]
    worker.collect(shares, 1)
    parts = {"simulator": [(Games, "step")], "acting": [(worker, "predict")], "learning": [(worker, "update")]}
    with profiling.cpu_seconds(parts) as spent:
        samples = [share["samples"] for share in worker.collect(shares, 1)]
        rates = [np.full(minibatch_steps(len(share["actions"]), config), 1e-4) for share in samples]
        jobs = [{"samples": share, "size": len(share["actions"]), "seed": 0} for share in samples]
        worker.update([{**job, "rates": r} for job, r in zip(jobs, rates, strict=True)])
    passes = sum(map(len, rates)) * config.batch_size
    steps = sum(len(share["actions"]) for share in samples)
    return profiling.breakdown(spent, steps, passes * MULTIPLY_ADDS_PER_SAMPLE)


def main() -> None:
    """Prints a JSON line for each shape of cluster, then the peer and the profile."""
    options = measure.options(__doc__)
    runs = []
    for name, flags in list(SHAPES.items())[: None if options.all_shapes else 1]:
        runs.append(measure.run([*TASK, *flags], options.seconds + 2, warmup=2))
        measure.emit("thought_game", name, runs[-1].beside(ORIGINAL_RATE))
    if options.sb3_python:
        (peer,) = measure.script(options.sb3_python, "ppo_sb3.py", "thought_game", f"--max_seconds={options.seconds}")
        measure.emit("thought_game", peer.pop("peer"), peer | {"tfdist_times": round(runs[0].rate / peer["rate"], 1)})
    measure.emit("thought_game", "the ps, for an iteration", runs[0].ps_load(2, runs[0].step_rate))
    measure.emit("thought_game", "one worker without a cluster", profile())


if __name__ == "__main__":
    main()
