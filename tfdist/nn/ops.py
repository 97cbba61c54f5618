"""What goes between layers, for tensors and for arrays alike.

On a CPU a network acts on NumPy arrays. Any TensorFlow op works there too, but costs tens of microseconds.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

Moments = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # A mean, a variance, and how many numbers each is of.
_pool: contextvars.ContextVar[Callable[..., Moments] | None] = contextvars.ContextVar("pool", default=None)


def concat(parts: Sequence[Any], axis: int) -> Any:
    """Joins the parts along an axis."""
    return np.concatenate(parts, axis) if isinstance(parts[0], np.ndarray) else tf.concat(parts, axis)


def reshape(x: Any, shape: Sequence[int]) -> Any:
    """The same numbers in another shape."""
    return x.reshape(shape) if isinstance(x, np.ndarray) else tf.reshape(x, shape)


def cast(x: Any, dtype: type) -> Any:
    """The same numbers in another NumPy type."""
    return x.astype(dtype, copy=False) if isinstance(x, np.ndarray) else tf.cast(x, dtype)


def one_hot(indices: Any, count: int) -> Any:
    """From whole numbers [N] of any type to float32 [N, count]."""
    if isinstance(indices, np.ndarray):
        return (indices[:, None] == np.arange(count)).astype(np.float32)
    return tf.one_hot(tf.cast(indices, tf.int32), count)


def clip(x: Any, low: Any, high: Any) -> Any:
    """Holds every number within [low, high]. NumPy's own `clip` is slow on small arrays."""
    return np.minimum(np.maximum(x, low), high) if isinstance(x, np.ndarray) else tf.clip_by_value(x, low, high)


def relu(x: Any) -> Any:
    """max(x, 0)."""
    return np.maximum(x, 0) if isinstance(x, np.ndarray) else tf.nn.relu(x)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return np.tanh(x) if isinstance(x, np.ndarray) else tf.tanh(x)


def rsqrt(x: Any) -> Any:
    """1 / sqrt(x)."""
    return x**-0.5 if isinstance(x, np.ndarray) else tf.math.rsqrt(x)


def dueling(value: Any, advantages: Any) -> Any:
    """Q = V + A - mean(A), with the actions on the last axis (Wang et al. 2016, arXiv 1511.06581)."""
    mean = np.mean if isinstance(advantages, np.ndarray) else tf.reduce_mean
    return value + (advantages - mean(advantages, -1, keepdims=True))


def batch_moments(x: tf.Tensor, axes: list[int]) -> Moments:
    """The moments over axes that include the minibatch's. Under `pooling`, they include other workers' shards."""
    moments = (*tf.nn.moments(x, axes), tf.cast(tf.reduce_prod(tf.gather(tf.shape(x), axes)), tf.float32))
    return pool(*moments) if (pool := _pool.get()) else moments


@contextlib.contextmanager
def pooling(pool: Callable[..., Moments]) -> Iterator[None]:
    """Inside the block, `pool` turns the moments of this worker's shard into those of the whole minibatch."""
    token = _pool.set(pool)
    try:
        yield
    finally:
        _pool.reset(token)


def where(condition: Any, x: Any, y: Any) -> Any:
    """x where the condition holds, and y elsewhere."""
    return np.where(condition, x, y) if isinstance(condition, np.ndarray) else tf.where(condition, x, y)


def scan_backwards(step: Callable[..., Any], sequences: Sequence[Any], last: Any) -> Any:
    """y_t = step(y_(t+1), *rows_t) for every t, given the y beyond the end. Time is the first axis."""
    if not isinstance(sequences[0], np.ndarray):
        return tf.scan(lambda y, rows: step(y, *rows), tuple(sequences), last, reverse=True)
    results = [last]
    for rows in zip(*(sequence[::-1] for sequence in sequences), strict=True):
        results.append(step(results[-1], *rows))
    return np.stack(results[:0:-1])


def require_rank(rank: int, **named: Any) -> None:
    """Raises unless all have this rank. A stray axis would broadcast in silence, and train on nonsense."""
    for name, x in named.items():
        if len(x.shape) != rank:
            raise ValueError(f"{name} must have rank {rank}, but its shape is {list(x.shape)}")


def zeros_like(x: Any) -> Any:
    """Zeros of x's shape. LiteRT's converter would fold `0 * x` into an empty constant if the batch size varies."""
    return np.zeros(x.shape, x.dtype) if isinstance(x, np.ndarray) else tf.zeros_like(x)
