"""The policy and the value function.

    Vectors                      A tower for the policy, and one for the value
    Images                       One trunk of convolutions, beside a tower for any numbers
    --network                    One torso, the user's
    Any of these, with an LSTM   One trunk, tower or torso, and then the LSTM

Each ends in two linear heads.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.envs.preprocessing import parts
from tfdist.nn import init, ops
from tfdist.nn.layers import LSTM, Conv2D, Dense
from tfdist.nn.layout import Params
from tfdist.nn.network import Layer, Network, Weight, chain
from tfdist.nn.torso import SideEffects, Torso
from tfdist.rl import torsos
from tfdist.rl.actor_critic import moments
from tfdist.rl.actor_critic.config import ActorCriticConfig
from tfdist.rl.actor_critic.environment import IMAGES, MASKS, NUMBERS, input_types
from tfdist.rl.distributions import Categorical, Distribution, Gaussian, restrict

STATES = "states"  # The LSTM's c and h before each step, side by side.
STARTS = "starts"  # In a batch of sequences, this is 1 at the first step of an episode.
# Each convolution's filters, size and stride, and then the features: of Mnih et al. 2015, and of Mnih et al. 2016.
_TRUNKS = {"large": (((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512), "small": (((16, 8, 4), (32, 4, 2)), 256)}
_LARGEST_INPUT = 10.0
_LOG_STD = "policy/log_std"  # The std is learned, and is the same for every observation.
_HIDDEN = init.orthogonal(math.sqrt(2))


class Outputs(NamedTuple):
    """The policy's head [N, width], the values [N] in the rewards' own units, and any states after the steps."""

    head: Any
    values: Any
    states: Any = None


class ActorCritic(Network):
    """From a batch of steps to the policy and the values.

    Attributes:
        distribution: What the head means.
        inputs: The type and shape of each input, for one step. Pixels stay bytes until the first layer.
        torso: The user's, if there is one.
    """

    def __init__(self, config: ActorCriticConfig) -> None:
        super().__init__()
        if min(config.action_shape, default=1) < 1 or math.prod(config.action_shape) != len(config.action_bounds):
            raise ValueError(f"actions of shape {config.action_shape} cannot have {len(config.action_bounds)} bounds")
        self._config, actions = config, (config.action_shape, config.action_bounds)
        self.distribution: Distribution = (
            Categorical(*actions) if config.discrete else Gaussian(*actions, start_inside=config.start_inside_bounds)
        )
        self.inputs = input_types(config)
        self._trunks: dict[str, list[Layer]] = {}
        self.torso: Torso | None = None
        self._lstm: LSTM | None = None
        self.has_towers = has_towers = not (config.network or config.images or config.lstm_size)
        size = config.num_numbers if has_towers else self._add_torso() if config.network else self._add_trunks()
        if config.lstm_size:
            self._lstm = self.add(LSTM("lstm", size, config.lstm_size, kernel=init.orthogonal(1.0)))
            size = config.lstm_size
            self.inputs[STATES] = np.dtype((np.float32, (2 * size,)))

        sizes = [size, *config.hidden_sizes] if has_towers else [size]
        self._policy, self._value = self._tower("policy", sizes), self._tower("value", sizes)
        outputs = self.distribution.width if config.discrete else len(config.action_bounds)
        # The policy's head is small, so that it starts almost without preferences.
        self._policy.append(self.add(Dense("policy/head", sizes[-1], outputs, kernel=init.orthogonal(0.01))))
        self._value.append(self.add(Dense("value/head", sizes[-1], 1, kernel=init.orthogonal(1.0))))
        if not config.discrete:
            self.weights[_LOG_STD] = Weight((outputs,), init.constant(math.log(config.initial_std)))

    def __call__(self, params: Params, inputs: Params, length: int = 1, effects: SideEffects | None = None) -> Outputs:
        """Runs the network.

        Args:
            params: The weights and the moments.
            inputs: By name, with a row for each step.
            length: With an LSTM, the rows are sequences of that many steps, end to end. Each begins in its first
                row's state.
            effects: Given in training, for the user's torso.
        """
        features, states = self._features(params, inputs, effects), None
        if self._lstm:
            features, states = self._remember(self._lstm, params, features, inputs, length)
        head, (mean, std) = self._head(params, inputs, features), moments.mean_and_std(params, moments.RETURNS)
        return Outputs(head, chain(self._value, params, features)[:, 0] * std + mean, states)

    def step(self, params: Params, *inputs: Any) -> tuple[Any, ...]:
        """For a predictor: the head, the values and any states, given the inputs in the order of `inputs`."""
        return self(params, dict(zip(self.inputs, inputs, strict=True)))[: 3 if self._lstm else 2]

    def policy_step(self, params: Params, *inputs: Any) -> Any:
        """`step` without the values: the head alone, or with an LSTM the head and the states."""
        named = dict(zip(self.inputs, inputs, strict=True))
        features = self._features(params, named, None)
        if not self._lstm:
            return self._head(params, named, features)
        features, states = self._remember(self._lstm, params, features, named, 1)
        return self._head(params, named, features), states

    def _head(self, params: Params, inputs: Params, features: Any) -> Any:
        head = chain(self._policy, params, features)
        if MASKS in inputs:
            head = restrict(head, inputs[MASKS])
        if _LOG_STD in self.weights:
            head = ops.concat([head, ops.zeros_like(head) + params[_LOG_STD]], axis=1)
        return head

    def _features(self, params: Params, inputs: Params, effects: SideEffects | None) -> Any:
        config, seen = self._config, {name: inputs[name] for name in (IMAGES, NUMBERS) if name in inputs}
        if NUMBERS in seen:
            seen[NUMBERS] = ops.reshape(seen[NUMBERS], [-1, config.num_numbers])
        if moments.has(params, moments.OBSERVATIONS):
            mean, std = moments.mean_and_std(params, moments.OBSERVATIONS)
            standardised = ops.clip((seen[NUMBERS] - mean) / std, -_LARGEST_INPUT, _LARGEST_INPUT)
            if self.torso and not config.scale_integers:
                standardised = tf.where(torsos.integer_columns(self._parts), seen[NUMBERS], standardised)
            seen[NUMBERS] = standardised
        if self.torso:
            return self.torso(params, torsos.split(self._parts, seen.get(IMAGES), seen.get(NUMBERS)), effects=effects)
        features = [chain(self._trunks.get(name, []), params, x) for name, x in seen.items()]
        return features[0] if len(features) == 1 else ops.concat(features, axis=1)

    def _remember(self, lstm: LSTM, params: Params, features: Any, inputs: Params, length: int) -> tuple[Any, Any]:
        """The LSTM's outputs and states, with its memory cleared wherever an episode starts."""
        first = inputs[STATES][::length]
        c, h = first[:, : lstm.units], first[:, lstm.units :]
        if length == 1:
            c, h = (part[0] for part in lstm(params, features[None], c, h))
        else:
            x, starts = (_swap_axes(tf.reshape(x, [-1, length, x.shape[1]])) for x in (features, inputs[STARTS]))
            c, h = (tf.reshape(_swap_axes(part), [-1, lstm.units]) for part in lstm(params, x, c, h, starts=starts))
        return h, ops.concat([c, h], axis=1)

    def _add_torso(self) -> int:
        config = self._config
        self._parts = parts.stored(config.observation_parts)
        if config.images and len(self._parts) == 1:  # It may have been stacked.
            self._parts = [self._parts[0]._replace(layout=(0, config.observation_shape[2], False))]
        space = parts.torso_space(self._parts, config.observation_shape[:2])
        self.torso = self.add(torsos.own_torso("torso", config.network, space, config.seed, config.keras_weight_order))
        return self.torso.outputs

    def _add_trunks(self) -> int:
        config, size = self._config, 0
        if config.images:
            convolutions, size = _TRUNKS[config.convolutions]
            shape, layers = config.observation_shape, self._trunks.setdefault(IMAGES, [])
            for i, sizes in enumerate(convolutions):
                conv = self.add(Conv2D(f"trunk/conv{i}", shape, *sizes, "relu", pixels=i == 0, kernel=_HIDDEN))
                layers.append(conv)
                shape = conv.output_shape
            layers.append(self.add(Dense("trunk/dense", math.prod(shape), size, "relu", kernel=_HIDDEN)))
        if config.num_numbers:
            widths = [config.num_numbers, *config.hidden_sizes]
            self._trunks[NUMBERS] = self._tower("numbers", widths)
            size += widths[-1]
        return size

    def _tower(self, name: str, sizes: list[int]) -> list[Layer]:
        pairs, activation = enumerate(itertools.pairwise(sizes)), self._config.activation
        return [self.add(Dense(f"{name}/dense{i}", *pair, activation, kernel=_HIDDEN)) for i, pair in pairs]


def _swap_axes(x: tf.Tensor) -> tf.Tensor:
    """Converts between [sequences, steps, size] and the LSTM's [steps, sequences, size]."""
    return tf.transpose(x, [1, 0, 2])
