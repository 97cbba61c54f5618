"""The Q network, under the original's checkpoint names."""

import math

import numpy as np
import tensorflow as tf

from tfdist.async_q.architecture import CONVOLUTIONS, LINEAR_LAYERS, SCOPE, weight_shapes
from tfdist.async_q.config import AsyncQConfig
from tfdist.nn import initializers
from tfdist.nn.conv import conv2d
from tfdist.nn.layout import Params

Activations = dict[str, tf.Tensor]

_STDDEV = 0.02


def initial_weights(config: AsyncQConfig) -> dict[str, np.ndarray]:
    """Fresh weights, fixed by the seed."""
    rng = np.random.default_rng(config.seed)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.zeros(shape, np.float32)
        if config.initializer == "he":
            gain = 1 if name.split("/")[1] in LINEAR_LAYERS else 2
            return initializers.normal(rng, shape, math.sqrt(gain / math.prod(shape[:-1])))
        return (initializers.truncated_normal if name.endswith("/w") else initializers.normal)(rng, shape, _STDDEV)

    return {name: draw(name, shape) for name, shape in weight_shapes(config).items()}


def q_values(params: Params, states: tf.Tensor, known: Activations | None = None) -> tuple[tf.Tensor, Activations]:
    """Q of every action in a batch of states, and the hidden layers' activations.

    Args:
        params: The weights. Their names choose the layers.
        states: [N, height, width, history] pictures or [N, size, history] vectors. Bytes are divided by 255.
        known: The activations that an earlier call returned for these very weights and states. Gradients are the same
            with them, and XLA drops the hidden layers' forward pass as dead code.
    """
    activations: Activations = {}

    def relu(layer: str, inputs: tf.Tensor) -> tf.Tensor:
        activations[layer] = tf.nn.relu(inputs if known is None else _with_value(inputs, known[layer]))
        return activations[layer]

    def dense(layer: str, inputs: tf.Tensor) -> tf.Tensor:
        matrix = params[f"{SCOPE}/{layer}/Matrix"]
        return tf.reshape(inputs, [-1, matrix.shape[0]]) @ matrix + params[f"{SCOPE}/{layer}/bias"]

    def hidden(layer: str, inputs: tf.Tensor) -> tf.Tensor:
        return relu(layer, dense(layer, inputs))

    features = tf.cast(states, tf.float32) / 255 if states.dtype == tf.uint8 else states
    if f"{SCOPE}/l1/w" in params:
        for layer, (_, stride, _) in CONVOLUTIONS.items():
            kernel, bias = params[f"{SCOPE}/{layer}/w"], params[f"{SCOPE}/{layer}/biases"]
            features = relu(layer, conv2d(features, kernel, bias, stride))
    else:
        features = hidden("l1", features)

    if f"{SCOPE}/q/Matrix" in params:
        return dense("q", hidden("l3", features)), activations
    value = dense("value_out", hidden("value_hid", features))
    advantages = dense("adv_out", hidden("adv_hid", features))
    return value + advantages - tf.reduce_mean(advantages, axis=1, keepdims=True), activations


def _with_value(tensor: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """`value`, with its gradient sent to `tensor`."""
    return tf.grad_pass_through(lambda _: tf.identity(value))(tensor)
