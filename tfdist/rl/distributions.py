"""Distributions over discrete actions. Drawing one is in NumPy, and what a loss needs is in TensorFlow."""

import numpy as np
import tensorflow as tf

from tfdist.nn.ops import require_rank

_FLOOR = 1e-10


def softmax(logits: np.ndarray) -> np.ndarray:
    """Probabilities over the last axis."""
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def sample(probs: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """One action for each row of [N, actions], by inverting the cumulative distribution at `uniforms`, [N].

    An action of probability 0 is never drawn, even if rounding leaves a row's sum below 1. NaNs give a valid action
    too, since reporting them is the trainer's job.
    """
    require_rank(2, probs=probs)
    cumulative = probs.cumsum(axis=1)
    return (cumulative[:, :-1] <= uniforms[:, None] * cumulative[:, -1:]).sum(axis=1)


def greedy(q: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
    """The first of the best actions that are allowed, along the last axis."""
    return (q if allowed is None else np.where(allowed, q, -np.inf)).argmax(axis=-1)


def epsilon_greedy(
    q: np.ndarray, epsilon: np.ndarray | float, rng: np.random.Generator, allowed: np.ndarray | None = None
) -> np.ndarray:
    """For each row of Q values, with probability `epsilon` any action that is allowed, or else the `greedy` one."""
    require_rank(2, q=q)
    explores = rng.random(len(q)) < epsilon
    uniform = rng.integers(q.shape[1], size=len(q)) if allowed is None else sample(allowed, rng.random(len(q)))
    return np.where(explores, uniform, greedy(q, allowed))


def pick(values: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """The entries of [..., actions] that `actions`, [...], name."""
    require_rank(len(values.shape) - 1, actions=actions)
    return tf.reduce_sum(values * tf.one_hot(actions, values.shape[-1]), axis=-1)


def log_prob(probs: tf.Tensor, actions: tf.Tensor, floor: float = _FLOOR) -> tf.Tensor:
    """ln p of each row's action. A probability counts as at least `floor`."""
    require_rank(2, probs=probs)
    return _log(pick(probs, actions), floor)


def entropy(probs: tf.Tensor, floor: float = _FLOOR) -> tf.Tensor:
    """-sum(p ln p) of each row."""
    require_rank(2, probs=probs)
    return -tf.reduce_sum(probs * _log(probs, floor), axis=1)


def _log(probs: tf.Tensor, floor: float) -> tf.Tensor:
    return tf.math.log(tf.clip_by_value(probs, floor, 1.0))
