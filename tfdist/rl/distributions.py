"""Distributions over actions. Drawing an action is in NumPy, and what a loss needs is in TensorFlow.

The functions are for one discrete choice. `Categorical` and `Gaussian` say what a policy's output, its head [N, width],
means for any action space. They use the policy's own actions [N, numbers], which are choices counted from 0, or
unclipped numbers whose bounds are -1 and 1. `for_env` translates those.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.nn import ops
from tfdist.nn.ops import require_rank

Bounds = Sequence[tuple[float | None, float | None]]  # For each number of an action. None is no bound.
LOG_TEMPERATURE = "policy/log_temperature"  # The weight with which a soft policy values its entropy.
_FLOOR = 1e-10
_HALF_LOG_TAU = 0.5 * math.log(math.tau)
_FORBIDDEN = np.float32(-1e30)  # Its probability is exactly 0. Minus infinity would make gradients NaN.


def restrict(logits: Any, allowed: Any) -> Any:
    """The logits of a policy that keeps to the allowed choices (Huang and Ontanon 2020, arXiv 2006.14171)."""
    return logits if allowed is None else ops.where(allowed, logits, _FORBIDDEN)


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


class Categorical:
    """Independent choices, whose logits lie side by side in the head."""

    dtype: Any = np.int32

    def __init__(self, shape: Sequence[int], bounds: Bounds) -> None:
        self._shape = [-1, *shape]
        self._low, high = np.array(bounds, np.int64).T
        self.choices: list[int] = (high - self._low + 1).tolist()
        edges = [0, *itertools.accumulate(self.choices)]
        self._parts = [slice(start, end) for start, end in itertools.pairwise(edges)]
        self.width: int = edges[-1]
        self.is_bits = bool(shape) and set(self.choices) == {2}

    def choose(self, head: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """A sample for each row; without `rng`, the most likely action."""
        head = head if rng is None else head + rng.gumbel(size=head.shape)  # The Gumbel-max trick.
        return np.array([head[:, part].argmax(axis=1) for part in self._parts], self.dtype).T

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        return (actions + self._low).reshape(self._shape)

    def log_prob(self, head: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        return tf.add_n([log_prob(probs, actions[:, i]) for i, probs in enumerate(self._probs(head))])

    def entropy(self, head: tf.Tensor) -> tf.Tensor:
        return tf.add_n([entropy(probs) for probs in self._probs(head)])

    def serve(self, head: tf.Tensor) -> dict[str, tf.Tensor]:
        """The most likely actions as the environment takes them, and the probabilities."""
        best = tf.stack([tf.argmax(head[:, part], axis=1) for part in self._parts], axis=1)
        return {"actions": tf.reshape(best + self._low, self._shape), "probs": tf.concat(self._probs(head), axis=1)}

    def _probs(self, head: tf.Tensor) -> list[tf.Tensor]:
        return [tf.nn.softmax(head[:, part]) for part in self._parts]


class Gaussian:
    """Independent normals. The head holds their means, and then the logarithms of their stds."""

    dtype: Any = np.float32

    def __init__(self, shape: Sequence[int], bounds: Bounds, start_inside: bool = True) -> None:
        """With `start_inside`, a number with one bound starts one std inside it.

        Beyond a bound all actions are clipped to the same one, so a policy that starts there gets no gradient.
        """
        self._shape = [-1, *shape]
        low, high = np.array(bounds, float).T  # None becomes NaN.
        self._centre, self._radius = np.nan_to_num((high + low) / 2), np.nan_to_num((high - low) / 2, nan=1.0)
        self._low, self._high = np.nan_to_num(low, nan=-np.inf), np.nan_to_num(high, nan=np.inf)
        if start_inside:
            one_bound = np.isnan(low) != np.isnan(high)
            self._centre = np.where(one_bound, np.clip(0, self._low + 1, self._high - 1), self._centre)
        self._size = len(low)
        self.width = 2 * self._size

    def choose(self, head: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """A sample for each row; without `rng`, the most likely action."""
        mean, log_std = self._halves(head)
        return mean if rng is None else mean + np.exp(log_std) * rng.standard_normal(mean.shape, np.float32)

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        return ops.clip(self._centre + self._radius * actions, self._low, self._high).reshape(self._shape)

    def log_prob(self, head: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        mean, log_std = self._halves(head)
        return -tf.reduce_sum(0.5 * tf.square((actions - mean) * tf.exp(-log_std)) + log_std + _HALF_LOG_TAU, axis=1)

    def entropy(self, head: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(self._halves(head)[1] + _HALF_LOG_TAU + 0.5, axis=1)

    def serve(self, head: tf.Tensor) -> dict[str, tf.Tensor]:
        """The most likely actions, and the normals before clipping, all in the environment's units."""
        mean, log_std = self._halves(head)
        mean = mean * self._radius + self._centre
        outputs = {
            "actions": tf.minimum(tf.maximum(mean, self._low), self._high),
            "mean": mean,
            "std": tf.exp(log_std) * self._radius,
        }
        return {name: tf.reshape(value, self._shape) for name, value in outputs.items()}

    def _halves(self, head: Any) -> tuple[Any, Any]:
        return head[:, : self._size], head[:, self._size :]


class SquashedGaussian(Gaussian):
    """The tanh of independent normals, whose actions lie within their bounds. Each number must have both.

    `log_prob` and `entropy` are those of the normals. The density of an action comes with it, from `draw`.
    """

    LOG_STD_RANGE = (-20.0, 2.0)

    def bounded(self, outputs: Any) -> Any:
        """The head, from a layer's outputs: the means as they are, and the logarithms of the stds in their range."""
        mean, log_std = self._halves(outputs)
        return ops.concat([mean, ops.clip(log_std, *self.LOG_STD_RANGE)], axis=1)

    def choose(self, head: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return np.tanh(super().choose(head, rng))

    def draw(self, head: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The actions that standard normal `noise` gives, and their log densities. Gradients pass through both."""
        mean, log_std = self._halves(head)
        normal = mean + tf.exp(log_std) * noise
        log_slope = 2 * (math.log(2) - normal - tf.nn.softplus(-2 * normal))  # ln(1 - tanh^2), even where tanh is 1.
        return tf.tanh(normal), -tf.reduce_sum(0.5 * tf.square(noise) + log_std + _HALF_LOG_TAU + log_slope, axis=1)

    def serve(self, head: tf.Tensor) -> dict[str, tf.Tensor]:
        """The actions of the means in the environment's units, and the normals before the tanh."""
        mean, log_std = self._halves(head)
        actions = super().serve(tf.concat([tf.tanh(mean), log_std], axis=1))["actions"]
        return {
            "actions": actions,
            "mean": tf.reshape(mean, self._shape),
            "std": tf.reshape(tf.exp(log_std), self._shape),
        }


Distribution = Categorical | Gaussian
