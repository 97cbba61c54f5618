"""The policy and the value function: two tanh towers for vectors, or one convolutional trunk for images."""

import itertools
import math
from typing import Any

import tensorflow as tf

from tfdist.nn import init, ops
from tfdist.nn.layers import Conv2D, Dense
from tfdist.nn.layout import Params
from tfdist.nn.network import Layer, Network, Weight, chain
from tfdist.ppo import moments
from tfdist.ppo.config import GymConfig
from tfdist.rl.policies import Categorical, Distribution, Gaussian

_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # The filters, size and stride of Mnih et al. 2015.
_IMAGE_FEATURES = 512
_LARGEST_INPUT = 10.0
_LOG_STD = "policy/log_std"  # Learned, and the same for every observation.
_HIDDEN = init.orthogonal(math.sqrt(2))


class ActorCritic(Network):
    """From a batch of observations to the policy's head and the values.

    Attributes:
        distribution: What the head means.
        observations: The shape and type of a batch. Pixels stay bytes until the first layer.
    """

    def __init__(self, config: GymConfig) -> None:
        super().__init__()
        shape, actions = config.observation_shape, (config.action_shape, config.action_bounds)
        self.distribution: Distribution = (
            Categorical(*actions) if config.discrete else Gaussian(*actions, start_inside=not config.old_reading)
        )
        self.observations = tf.TensorSpec([None, *shape], tf.uint8 if config.images else tf.float32)
        self._trunk = self._convolutions(shape) if config.images else []
        sizes = [_IMAGE_FEATURES] if config.images else [math.prod(shape), *config.hidden_sizes]
        self._policy, self._value = self._tower("policy", sizes), self._tower("value", sizes)
        outputs = self.distribution.width if config.discrete else len(config.action_bounds)
        # The policy's head is small, so that it starts almost without preferences.
        self._policy.append(self.add(Dense("policy/head", sizes[-1], outputs, kernel=init.orthogonal(0.01))))
        self._value.append(self.add(Dense("value/head", sizes[-1], 1, kernel=init.orthogonal(1.0))))
        if not config.discrete:
            self.weights[_LOG_STD] = Weight((outputs,), init.zeros)

    def __call__(self, params: Params, observations: Any) -> tuple[Any, Any]:
        """The head [N, width], and the values [N] in the rewards' own units. `params` holds the moments too."""
        x = observations
        if moments.has(params, moments.OBSERVATIONS):
            mean, std = moments.mean_and_std(params, moments.OBSERVATIONS)
            x = ops.clip((ops.reshape(x, [-1, mean.shape[0]]) - mean) / std, -_LARGEST_INPUT, _LARGEST_INPUT)
        features = chain(self._trunk, params, x)
        head = chain(self._policy, params, features)
        if _LOG_STD in self.weights:
            head = ops.concat([head, 0 * head + params[_LOG_STD]], axis=1)
        mean, std = moments.mean_and_std(params, moments.RETURNS)
        return head, chain(self._value, params, features)[:, 0] * std + mean

    def _convolutions(self, shape: tuple[int, ...]) -> list[Layer]:
        layers: list[Layer] = []
        for i, sizes in enumerate(_CONVOLUTIONS):
            conv = self.add(Conv2D(f"trunk/conv{i}", shape, *sizes, "relu", pixels=i == 0, kernel=_HIDDEN))
            layers.append(conv)
            shape = conv.output_shape
        return [*layers, self.add(Dense("trunk/dense", math.prod(shape), _IMAGE_FEATURES, "relu", kernel=_HIDDEN))]

    def _tower(self, name: str, sizes: list[int]) -> list[Layer]:
        pairs = enumerate(itertools.pairwise(sizes))
        return [self.add(Dense(f"{name}/dense{i}", *pair, "tanh", kernel=_HIDDEN)) for i, pair in pairs]
