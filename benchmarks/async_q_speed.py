"""Async Q's speed on Breakout-v0 at exploration 0.1, beside the original and Stable-Baselines3's DQN."""

from typing import Any

import ale_py
import measure
import profiling

ORIGINAL_RATE = 190
TASK = ["async_q", "--env_name=Breakout-v0", "--ep_start=0.1", "--ep_end=0.1"]
SHAPES = {
    "1 ps, 2 workers": ["--num_workers=2"],
    "1 ps, 1 worker": ["--num_workers=1"],
    "one process, 2 threads": ["--num_workers=0", "--num_threads=2"],
}
# Its default comes first. The others give it the batching that tfdist's workers have.
PEER_SHAPES = [["--envs=1"], ["--envs=16"], ["--envs=16", "--subprocesses"]]
BATCH = 32
PROFILED = 100  # Updates.
FIRST_LAYER = 20 * 20 * 16 * 8 * 8 * 4
FORWARD = FIRST_LAYER + 9 * 9 * 32 * 4 * 4 * 16 + 2592 * 256 + 256 * 4
# The online and the target network forwards, every weight's gradient, and every layer's but the input's.
MULTIPLY_ADDS_PER_STEP = 4 * FORWARD - FIRST_LAYER


def profile(updates: int) -> dict[str, Any]:
    """CPU microseconds for each step of one worker, without a cluster."""
    profiling.use_one_core()
    from tfdist.async_q.trainer import AsyncQ
    from tfdist.nn.compiler import Predictor
    from tfdist.rl.learner import Learner

    worker = profiling.lone_worker(AsyncQ, ep_start=0.1, ep_end=0.1)
    parts = {
        "simulator": [(ale_py.AtariEnv, "step"), (ale_py.AtariEnv, "reset")],
        "acting_and_targets": [(Predictor, "__call__")],
        "learning": [(Learner, "update")],
    }
    steps = updates * BATCH
    with profiling.cpu_seconds(parts) as spent:
        worker.learn(0, steps)
    return profiling.breakdown(spent, steps, steps * MULTIPLY_ADDS_PER_STEP)


def main() -> None:
    """Prints a JSON line for each measurement."""
    options = measure.options(__doc__)
    runs = []
    for name, flags in list(SHAPES.items())[: None if options.all_shapes else 1]:
        runs.append(measure.run([*TASK, *flags], options.seconds + 10, warmup=10))
        measure.emit("async_q", name, runs[-1].beside(ORIGINAL_RATE))
    for flags in PEER_SHAPES if options.sb3_python else []:
        (peer,) = measure.script(options.sb3_python, "async_q_peer.py", *flags, f"--seconds={options.seconds}")
        times = round(runs[0].rate / peer["rate"], 1)
        measure.emit("async_q", f"Stable-Baselines3 DQN {' '.join(flags)}", peer | {"tfdist_times": times})
    measure.emit("async_q", "the ps, for an update", runs[0].ps_load(2, runs[0].rate / BATCH))
    measure.emit("async_q", "one worker without a cluster", profile(PROFILED))


if __name__ == "__main__":
    main()
