"""Exploration and the learning rate as functions of the global step."""

import numpy as np

from tfdist.async_q.config import AsyncQConfig


def draw_floors(config: AsyncQConfig, rng: np.random.Generator) -> np.ndarray:
    """The final probability of a random action for each of a worker's actors."""
    return rng.choice(config.ep_end_choices if config.ep_end is None else [config.ep_end], config.actors)


def exploration(config: AsyncQConfig, floors: np.ndarray, step: int) -> np.ndarray:
    """Each actor's probability of a random action."""
    remaining = max(0.0, 1 - max(0, step - config.learn_start) / config.ep_end_t)
    return floors + np.maximum(0, config.ep_start - floors) * remaining


def learning_rate(config: AsyncQConfig, step: int) -> float:
    """Falls linearly to 0 just after `max_step`."""
    return config.learning_rate * max(0, config.max_step - step + 1) / max(1, config.max_step)
