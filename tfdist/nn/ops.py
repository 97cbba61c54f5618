"""What goes between layers, for tensors and for arrays alike.

On a CPU a network acts on NumPy arrays. Any TensorFlow op works there too, but costs tens of microseconds.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def concat(parts: Sequence[Any], axis: int) -> Any:
    """Joins the parts along an axis."""
    return np.concatenate(parts, axis) if isinstance(parts[0], np.ndarray) else tf.concat(parts, axis)


def reshape(x: Any, shape: Sequence[int]) -> Any:
    """The same numbers in another shape."""
    return x.reshape(shape) if isinstance(x, np.ndarray) else tf.reshape(x, shape)


def clip(x: Any, low: float, high: float) -> Any:
    """Holds every number within [low, high]."""
    return x.clip(low, high) if isinstance(x, np.ndarray) else tf.clip_by_value(x, low, high)


def centre(x: Any) -> Any:
    """Subtracts the mean over the last axis."""
    return x - (x.mean(-1, keepdims=True) if isinstance(x, np.ndarray) else tf.reduce_mean(x, -1, keepdims=True))
