"""Initial weights, drawn in NumPy so that a seed fixes them on any cluster."""

import numpy as np

Shape = tuple[int, ...]


def uniform(rng: np.random.Generator, shape: Shape, limit: float) -> np.ndarray:
    """Uniform on [-limit, limit]."""
    return rng.uniform(-limit, limit, shape).astype(np.float32)


def normal(rng: np.random.Generator, shape: Shape, stddev: float, mean: float = 0.0) -> np.ndarray:
    """Normal, not truncated."""
    return rng.normal(mean, stddev, shape).astype(np.float32)


def truncated_normal(rng: np.random.Generator, shape: Shape, stddev: float) -> np.ndarray:
    """Normal around 0, redrawn beyond two deviations, as in TF1."""
    values = rng.standard_normal(shape)
    while (outside := np.abs(values) > 2).any():
        values[outside] = rng.standard_normal(outside.sum())
    return (values * stddev).astype(np.float32)
