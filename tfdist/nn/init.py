"""Initialisers. They draw in NumPy, so that a seed fixes the weights on any cluster."""

import math
from collections.abc import Callable

import numpy as np

Shape = tuple[int, ...]
Initializer = Callable[[np.random.Generator, Shape], np.ndarray]


def constant(value: float) -> Initializer:
    """Every weight has this value."""
    return lambda _, shape: np.full(shape, value)


zeros, ones = constant(0), constant(1)


def uniform(limit: float) -> Initializer:
    """Uniform on [-limit, limit]."""
    return lambda rng, shape: rng.uniform(-limit, limit, shape)


def normal(std: float, mean: float = 0.0) -> Initializer:
    """Normal, not truncated."""
    return lambda rng, shape: rng.normal(mean, std, shape)


def truncated_normal(std: float) -> Initializer:
    """Normal around 0, redrawn beyond two stds, as in TF1."""

    def draw(rng: np.random.Generator, shape: Shape) -> np.ndarray:
        values = rng.standard_normal(shape)
        while (outside := np.abs(values) > 2).any():
            values[outside] = rng.standard_normal(outside.sum())
        return values * std

    return draw


def he(gain: float = 2.0) -> Initializer:
    """Normal, with the variance gain / fan-in. A gain of 2 suits a ReLU (He et al. 2015, arXiv 1502.01852)."""
    return lambda rng, shape: rng.normal(0, math.sqrt(gain / math.prod(shape[:-1])), shape)


def orthogonal(gain: float) -> Initializer:
    """A random matrix with orthonormal rows or columns, times `gain` (Saxe et al. 2013, arXiv 1312.6120)."""

    def draw(rng: np.random.Generator, shape: Shape) -> np.ndarray:
        rows, columns = math.prod(shape[:-1]), shape[-1]
        q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns)), np.float32))
        q = q * np.sign(np.diag(r))  # Without this, the directions are not uniform.
        return gain * (q if rows >= columns else q.T).reshape(shape)

    return draw
