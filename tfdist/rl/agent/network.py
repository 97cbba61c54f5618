"""The first layers of a network for any environment, which turn an observation into features.

Vectors     The standardised vector itself. Each head then has a tower of dense layers of its own
Images      One trunk of convolutions, beside a tower for any numbers
--network   One torso, the user's
"""

import abc
import itertools
import math
from typing import Any

import tensorflow as tf

from tfdist.envs.preprocessing import parts
from tfdist.nn import init, ops
from tfdist.nn.layers import Conv2D, Dense, LayerNormReLU
from tfdist.nn.layout import Params
from tfdist.nn.network import Layer, Network, Weight, chain
from tfdist.nn.torso import SideEffects, Torso
from tfdist.rl import background, torsos
from tfdist.rl.agent import moments
from tfdist.rl.agent.config import GymnasiumConfig
from tfdist.rl.agent.environment import IMAGES, NUMBERS, input_types
from tfdist.rl.distributions import Distribution

BACKGROUND = "background"
STATES = "states"  # The LSTM's c and h before each step, side by side.
# Each convolution's filters, size and stride, and then the features: of Mnih et al. 2015, and of Mnih et al. 2016.
_TRUNKS = {"large": (((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512), "small": (((16, 8, 4), (32, 4, 2)), 256)}
_LARGEST_INPUT = 10.0
_HIDDEN = init.orthogonal(math.sqrt(2))


class AgentNetwork(Network, abc.ABC):
    """A subclass adds its heads, and sets `distribution`.

    Attributes:
        distribution: What the policy's head means.
        inputs: The type and shape of each input, for one step. Pixels stay bytes until the first layer.
        torso: The user's, if there is one.
        has_towers: Whether `features` has no layers, so that each head needs hidden layers of its own.
        num_features: The width of what `features` gives.
        tower_weights: How the weights of a tower's layers start.
    """

    distribution: Distribution
    tower_weights = staticmethod(_HIDDEN)

    def __init__(self, config: GymnasiumConfig, *, memory: bool = False, layer_norm: bool = False) -> None:
        """With `memory` the heads are to share an LSTM, so that vectors too pass through one trunk."""
        super().__init__()
        if min(config.action_shape, default=1) < 1 or math.prod(config.action_shape) != len(config.action_bounds):
            raise ValueError(f"actions of shape {config.action_shape} cannot have {len(config.action_bounds)} bounds")
        self._config, self._layer_norm = config, layer_norm
        self.inputs = input_types(config)
        self._trunks: dict[str, list[Layer]] = {}
        self.torso: Torso | None = None
        if config.subtract_background and config.images:
            self.weights[BACKGROUND] = Weight(config.observation_shape, init.zeros)
        self.has_towers = not (config.network or config.images or memory)
        if self.has_towers:
            self.num_features = config.num_numbers
        else:
            self.num_features = self._add_torso() if config.network else self._add_trunks()

    @property
    def untrained(self) -> set[str]:
        return super().untrained | (self.weights.keys() & {BACKGROUND})

    @abc.abstractmethod
    def policy_step(self, params: Params, *inputs: Any) -> Any:
        """The policy's head, given the inputs in the order of `inputs`. With `STATES` among them, also the next."""

    @abc.abstractmethod
    def serve(self, params: Params, inputs: Params) -> Params:
        """What a model's `predict` gives, by name."""

    def features(self, params: Params, inputs: Params, effects: SideEffects | None = None) -> Any:
        """[N, num_features] from the inputs by name. With `effects`, a user's torso runs in training mode."""
        config, seen = self._config, {name: inputs[name] for name in (IMAGES, NUMBERS) if name in inputs}
        if BACKGROUND in self.weights:
            seen[IMAGES] = background.distance(seen[IMAGES], params[BACKGROUND])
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

    def head(self, name: str, sizes: list[int], outputs: int, gain: float) -> list[Layer]:
        """Adds a `tower` and a linear layer on it, whose first weights have that scale. Returns all the layers."""
        return [
            *self.tower(name, sizes),
            self.add(Dense(f"{name}/head", sizes[-1], outputs, kernel=init.orthogonal(gain))),
        ]

    def tower(self, name: str, sizes: list[int]) -> list[Layer]:
        """Adds hidden dense layers from `sizes[0]` numbers to `sizes[-1]`, and returns them."""
        layers: list[Layer] = []
        activation = None if self._layer_norm else self._config.activation
        for i, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
            layers.append(self.add(Dense(f"{name}/dense{i}", inputs, outputs, activation, kernel=self.tower_weights)))
            if self._layer_norm:
                layers.append(self.add(LayerNormReLU(f"{name}/norm{i}", (outputs,))))
        return layers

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
            self._trunks[NUMBERS] = self.tower("numbers", widths)
            size += widths[-1]
        return size
