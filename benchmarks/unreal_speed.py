"""UNREAL's speed and memory beside the original's, with all auxiliary tasks and rollouts of 20.

The original was measured with two threads and full replay buffers of 2000 steps, so these runs have two actors too, and
are timed once their buffers are full.
"""

from typing import Any

import measure
import profiling

# The settings, and the original's steps per second.
WORLDS = {"maze": ({"env_type": "maze"}, 158), "Breakout": ({"env_type": "gym", "env_name": "Breakout-v0"}, 128)}
SHAPES = {
    "1 ps, 2 workers": ["--num_workers=2"],
    "one process, 2 threads": ["--num_workers=0", "--num_threads=2"],
    "1 ps, 1 worker": ["--num_workers=1"],
}
WARMUP_SECONDS = 20  # Breakout's buffers take more than ten to fill.
ROLLOUT = 20
PROFILED = 3  # Units of work.
FIRST_LAYER = 20 * 20 * 16 * 8 * 8 * 3
CONVOLUTIONS = FIRST_LAYER + 9 * 9 * 32 * 4 * 4 * 16
FORWARD = CONVOLUTIONS + 2592 * 256 + 517 * 1024
PIXEL_HEAD = 256 * 2592 + 9 * 9 * 32 * 4 * 4 * 5
# Acting; then forwards and backwards over three sequences, reward prediction's three frames and pixel control's head.
MULTIPLY_ADDS_PER_UPDATE = (
    20 * FORWARD + 63 * (3 * FORWARD - FIRST_LAYER) + 3 * (3 * CONVOLUTIONS - FIRST_LAYER) + 21 * 3 * PIXEL_HEAD
)


def profile(settings: dict[str, str], units: int) -> dict[str, Any]:
    """CPU microseconds for each step of one worker with one actor, without a cluster."""
    profiling.use_one_core()
    from tfdist.rl.environments.base import TrackedEnv
    from tfdist.rl.learner import Learner
    from tfdist.unreal.network import UnrealPolicy
    from tfdist.unreal.trainer import Unreal

    worker = profiling.lone_worker(Unreal, **settings, corrected=False, parallel_size=1, experience_history_size=500)
    while not worker.train(0)["steps"]:
        pass
    parts = {
        "simulator": [(TrackedEnv, "step"), (TrackedEnv, "restart")],
        "acting": [(UnrealPolicy, "__call__")],
        "learning": [(Learner, "gradients"), (Learner, "apply")],
    }
    with profiling.cpu_seconds(parts) as spent:
        steps = sum(worker.train(0)["steps"] for _ in range(units))
    return profiling.breakdown(spent, steps, units * worker.config.exchange_period * MULTIPLY_ADDS_PER_UPDATE)


def main() -> None:
    """Prints a JSON line for each measurement."""
    options = measure.options(__doc__)
    for world, (settings, original_rate) in WORLDS.items():
        task = [
            "unreal",
            "--preset=original",
            "--parallel_size=2",
            *(f"--{name}={value}" for name, value in settings.items()),
        ]
        runs = []
        for name, flags in list(SHAPES.items())[: None if options.all_shapes else 2]:
            runs.append(measure.run([*task, *flags], options.seconds + WARMUP_SECONDS, warmup=WARMUP_SECONDS))
            measure.emit(f"unreal, {world}", name, runs[-1].beside(original_rate))
        measure.emit(f"unreal, {world}", "the ps, for an update", runs[0].ps_load(2, runs[0].rate / ROLLOUT))
    # Last, because a process that has loaded TensorFlow takes a share of the libraries off the runs' memory.
    for world, (settings, _) in WORLDS.items():
        measure.emit(f"unreal, {world}", "one worker without a cluster", profile(settings, PROFILED))


if __name__ == "__main__":
    main()
