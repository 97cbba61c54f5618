"""Exploration and the learning rate as functions of the global step."""

import numpy as np


def exploration(step: int, start: float, floors: np.ndarray, delay: int, duration: int) -> np.ndarray:
    """Each environment's probability of a random action.

    It stays at `start` for `delay` steps, and then falls linearly to the environment's floor in `duration` steps.
    """
    remaining = max(0.0, 1 - max(0, step - delay) / duration)
    return floors + np.maximum(0, start - floors) * remaining


def learning_rate(step: int, start: float, last_step: int) -> float:
    """Falls linearly from `start`, and reaches 0 just after `last_step`."""
    return start * max(0, last_step - step + 1) / max(1, last_step)
