"""Batch norm as TF1's fused kernel computed it."""

import tensorflow as tf

from tfdist.nn.layout import Params

_EPSILON = 1.001e-5  # The fused kernel's floor.
_DECAY = 0.9


class BatchNorm:
    """Normalises over all but the last axis, for one pass through a network.

    Training uses the batch's mean and biased variance, and moves the statistics towards its unbiased variance.

    Attributes:
        moved: The new `moving_mean` and `moving_variance` of each layer that was called in training.
    """

    def __init__(self, params: Params, training: bool) -> None:
        self.moved: dict[str, tf.Tensor] = {}
        self._params = params
        self._training = training

    def __call__(self, name: str, x: tf.Tensor) -> tf.Tensor:
        mean, variance = self._params[f"{name}/moving_mean"], self._params[f"{name}/moving_variance"]
        if self._training:
            batch_mean, batch_variance = tf.nn.moments(x, axes=list(range(x.shape.rank - 1)))
            count = tf.cast(tf.reduce_prod(tf.shape(x)[:-1]), tf.float32)
            unbiased = batch_variance * count / tf.maximum(count - 1, 1)
            self.moved[f"{name}/moving_mean"] = _DECAY * mean + (1 - _DECAY) * batch_mean
            self.moved[f"{name}/moving_variance"] = _DECAY * variance + (1 - _DECAY) * unbiased
            mean, variance = batch_mean, batch_variance
        scale = tf.math.rsqrt(variance + _EPSILON) * self._params[f"{name}/gamma"]
        return (x - mean) * scale + self._params[f"{name}/beta"]
