"""The policy and the value function: two tanh towers for vectors, or one convolutional trunk for images."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.nn.conv import conv2d
from tfdist.nn.layout import Arrays
from tfdist.ppo import moments
from tfdist.ppo.config import GymConfig
from tfdist.ppo.distributions import distribution_of

# The kernel's side, the stride and the filters of Mnih et al. 2015.
_CONVOLUTIONS = ((8, 4, 32), (4, 2, 64), (3, 1, 64))
_IMAGE_FEATURES = 512
_LARGEST_INPUT = 10.0
_LOG_STD = "policy/log_std"  # Learned, and the same for every observation.


def initial_weights(config: GymConfig) -> dict[str, np.ndarray]:
    """Orthogonal weights. The policy's head is small, so that it starts almost without preferences."""
    rng = np.random.default_rng(config.seed)
    outputs = distribution_of(config).width if config.discrete else len(config.action_bounds)
    hidden: dict[str, tuple[int, ...]] = {}
    if config.images:
        side, _, channels = config.observation_shape
        for i, (kernel, stride, filters) in enumerate(_CONVOLUTIONS):
            hidden[f"trunk/conv{i}"] = (kernel, kernel, channels, filters)
            side, channels = (side - kernel) // stride + 1, filters
        hidden["trunk/dense"] = (side * side * channels, features := _IMAGE_FEATURES)
    else:
        sizes = [math.prod(config.observation_shape), *config.hidden_sizes]
        for tower in ("policy", "value"):
            hidden |= {f"{tower}/dense{i}": shape for i, shape in enumerate(itertools.pairwise(sizes))}
        features = sizes[-1]
    layers = [(name, shape, math.sqrt(2)) for name, shape in hidden.items()]
    layers += [("policy/head", (features, outputs), 0.01), ("value/head", (features, 1), 1.0)]
    weights = {} if config.discrete else {_LOG_STD: np.zeros(outputs, np.float32)}
    for name, shape, gain in layers:
        weights[f"{name}/weights"] = gain * _orthogonal(rng, shape)
        weights[f"{name}/bias"] = np.zeros(shape[-1], np.float32)
    return weights


def forward(params: Any, observations: Any, config: GymConfig) -> tuple[Any, Any]:
    """The policy's head [N, width] and the values [N], in the rewards' own units.

    `params` holds the weights and the moments. For vectors, NumPy arrays serve as well as tensors.
    """
    ops, clip = (np, np.clip) if isinstance(observations, np.ndarray) else (tf, tf.clip_by_value)

    def linear(name: str, x: Any) -> Any:
        return x @ params[f"{name}/weights"] + params[f"{name}/bias"]

    if config.images:
        x = tf.cast(observations, tf.float32) / 255
        for i, (_, stride, _) in enumerate(_CONVOLUTIONS):
            x = tf.nn.relu(conv2d(x, params[f"trunk/conv{i}/weights"], params[f"trunk/conv{i}/bias"], stride))
        policy = value = tf.nn.relu(linear("trunk/dense", ops.reshape(x, [-1, math.prod(x.shape[1:])])))
    else:
        x = ops.reshape(observations, [-1, math.prod(config.observation_shape)])
        if config.normalize_observations:
            mean, deviation = moments.mean_and_deviation(params, moments.OBSERVATIONS)
            x = clip((x - mean) / deviation, -_LARGEST_INPUT, _LARGEST_INPUT)
        policy = value = x
        for i in range(len(config.hidden_sizes)):
            policy, value = ops.tanh(linear(f"policy/dense{i}", policy)), ops.tanh(linear(f"value/dense{i}", value))
    head = linear("policy/head", policy)
    if not config.discrete:
        head = ops.concat([head, ops.zeros_like(head) + params[_LOG_STD]], axis=1)
    mean, deviation = moments.mean_and_deviation(params, moments.RETURNS)
    return head, linear("value/head", value)[:, 0] * deviation + mean


def observation_dtype(config: GymConfig) -> Any:
    """Pixels stay bytes until the network's first layer."""
    return np.uint8 if config.images else np.float32


def observation_spec(config: GymConfig) -> tf.TensorSpec:
    """A batch of observations."""
    return tf.TensorSpec([None, *config.observation_shape], observation_dtype(config))


class Forward:
    """`forward` from arrays to arrays, for the few observations of one step.

    A call into TensorFlow costs ten times what the towers do, so they run in NumPy.
    """

    def __init__(self, config: GymConfig, weights: Arrays) -> None:
        self._config = config
        self._traced: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]] | None = None
        self._variables: dict[str, tf.Variable] = {}
        self._weights = weights
        if config.images:
            self._variables = {name: tf.Variable(array, trainable=False) for name, array in weights.items()}
            function = tf.function(lambda images: forward(self._variables, images, config), autograph=False)
            self._traced = function.get_concrete_function(observation_spec(config))

    def load(self, weights: Arrays) -> None:
        self._weights = weights
        for name, variable in self._variables.items():
            variable.assign(weights[name], read_value=False)

    def __call__(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._traced is None:
            return forward(self._weights, observations, self._config)
        head, values = self._traced(tf.constant(observations))
        return head.numpy(), values.numpy()


def _orthogonal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns)), np.float32))
    q = q * np.sign(np.diag(r))  # Without this, the directions are not uniform.
    return (q if rows >= columns else q.T).reshape(shape)
