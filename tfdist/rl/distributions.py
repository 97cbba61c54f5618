"""Choosing actions from a network's outputs."""

import numpy as np


def epsilon_greedy(q: np.ndarray, epsilon: np.ndarray | float, rng: np.random.Generator) -> np.ndarray:
    """For each row of Q values, a uniform action with probability `epsilon`, or else the first best one."""
    return np.where(rng.random(len(q)) < epsilon, rng.integers(q.shape[1], size=len(q)), q.argmax(axis=1))
