"""Microseconds for one call of `model.act` on fresh weights, beside the export's signature and a batch."""

import functools
import tempfile
import timeit
from collections.abc import Callable

import gymnasium
import measure
import numpy as np
import tensorflow as tf

import tfdist

# The command, the environment, and other settings.
CASES = {
    "ppo": ("ppo", "CartPole-v1", {}),
    "ppo, continuous": ("ppo", "Pendulum-v1", {}),
    "ppo, LSTM": ("ppo", "CartPole-v1", {"lstm_size": 64}),
    "ppo, mask": ("ppo", "Taxi-v4", {}),
    "async_q": ("async_q", "CartPole-v1", {}),
}
BATCH = 64
CALLS, TURNS = 50, 41


def microseconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Each call's median over the turns that they take. Taking turns spreads a slow spell of the machine over all."""
    turns = [[timeit.timeit(call, number=CALLS) for call in calls.values()] for _ in range(TURNS)]
    return dict(zip(calls, np.round(1e6 * np.median(turns, axis=0) / CALLS, 1).tolist(), strict=True))


def time_case(command: str, env_name: str, settings: dict[str, int]) -> dict[str, float]:
    """Saves fresh weights, and times each way to act with them."""
    with tempfile.TemporaryDirectory() as run_dir:
        model = tfdist.learn(command, env_name, run_dir=run_dir, num_workers=0, max_seconds=0, **settings)
    observation, info = gymnasium.make(env_name).reset(seed=0)
    mask = info.get("action_mask")
    state = model.act(observation, None, mask)[1]
    batch = [None if x is None else np.array([x] * BATCH) for x in (observation, state, mask)]
    acting = model.acting()
    signature = tf.function(functools.partial(acting.function, model.serving().weights))
    inputs, _ = acting.checked_inputs(observation, state, mask, 0.0)
    calls: dict[str, Callable[[], object]] = {
        "one": lambda: model.act(observation, state, mask),
        "sampled": lambda: model.act(observation, state, mask, greedy=False),
        f"batch_of_{BATCH}": lambda: model.act(*batch),
        "tensorflow": lambda: signature(inputs)["action"].numpy(),
    }
    return microseconds(calls)


def main() -> None:
    """Records every case."""
    for name, case in CASES.items():
        measure.keep("act_speed", name, time_case(*case))


if __name__ == "__main__":
    main()
