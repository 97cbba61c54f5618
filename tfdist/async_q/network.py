"""The Q network, under the original's checkpoint names."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from tfdist.async_q.config import CONVOLUTIONS, AsyncQConfig
from tfdist.checkpoint.names import TARGET_SCOPE
from tfdist.nn import init, ops
from tfdist.nn.layers import Conv2D, Dense, LayerNormReLU
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.network import Layer, Network, Weight, chain
from tfdist.nn.torso import SideEffects, Torso
from tfdist.rl.background import distance
from tfdist.rl.torsos import own_torso

SCOPE = "prediction"
BACKGROUND = f"{SCOPE}/background"
_ORIGINAL_STD = 0.02


class QNetwork(Network):
    """From a batch of states to the value of each action."""

    def __init__(
        self,
        state_shape: tuple[int, ...],
        num_actions: int,
        hidden_size: int,
        *,
        conv_filters: tuple[int, ...],
        dueling: bool,
        he: bool,
        layer_norm: bool,
        background: bool,
        torso: Torso | None = None,
    ) -> None:
        """Declares the layers.

        Args:
            state_shape: [height, width, history] for pixels, or [size, history] for numbers.
            num_actions: The number of outputs.
            hidden_size: The width of each hidden dense layer.
            conv_filters: The filters of each of two or three convolutions, which only pixels pass through.
            dueling: Whether the value and the advantages have separate streams (Wang et al. 2016).
            he: Whether fresh weights are scaled to each layer's inputs. Otherwise all have the original's std.
            layer_norm: Whether each hidden layer is normalised before its ReLU.
            background: Whether the first layer sees each pixel's distance from a stored image.
            torso: A user's layers, which replace the convolutions or the first dense layer.
        """
        super().__init__()
        self._he, self._layer_norm = he, layer_norm
        self._torso: list[Layer] = []
        self._own_torso = torso and self.add(torso)
        if torso:
            features = torso.outputs
        elif len(state_shape) == 3:
            shape: tuple[int, ...] = state_shape
            for name, filters, window in zip(("l1", "l2", "l2b"), conv_filters, CONVOLUTIONS, strict=False):
                layers, shape = self._convolution(name, shape, filters, *window)
                self._torso += layers
            features = math.prod(shape)
        else:
            self._torso, features = self._hidden("l1", math.prod(state_shape), hidden_size), hidden_size

        def stream(hidden: str, output: str, outputs: int) -> list[Layer]:
            gain = 0.1 if layer_norm else 1  # Normalised features are large, and the first Q values should not be.
            return [*self._hidden(hidden, features, hidden_size), self._dense(output, hidden_size, outputs, None, gain)]

        self._value = stream("value_hid", "value_out", 1) if dueling else None
        self._head = stream("adv_hid", "adv_out", num_actions) if dueling else stream("l3", "q", num_actions)
        if background:
            self.weights[BACKGROUND] = Weight(state_shape, init.zeros)

    def __call__(self, params: Params, states: Any, effects: SideEffects | None = None) -> Any:
        """The Q values, [N, actions]. With `effects`, a user's torso runs in training mode."""
        if BACKGROUND in self.weights:
            states = distance(states, params[BACKGROUND])
        if self._own_torso:
            states = tf.cast(states, tf.float32)
            states = states if len(states.shape) == 4 else tf.reshape(states, [-1, math.prod(states.shape[1:])])
            features = self._own_torso(params, states, effects=effects)
        else:
            features = chain(self._torso, params, states)
        outputs = chain(self._head, params, features)
        return ops.dueling(chain(self._value, params, features), outputs) if self._value else outputs

    def _convolution(
        self, name: str, shape: tuple[int, ...], filters: int, size: int, stride: int
    ) -> tuple[list[Layer], tuple[int, ...]]:
        """A convolution with its normalisation and ReLU, and the shape of their output."""
        names, activation = (f"{SCOPE}/{name}/w", f"{SCOPE}/{name}/biases"), None if self._layer_norm else "relu"
        kernel = init.he() if self._he else init.truncated_normal(_ORIGINAL_STD)
        layer = self.add(Conv2D(names, shape, filters, size, stride, activation, pixels=name == "l1", kernel=kernel))
        return [layer, *self._normalisation(name, layer.output_shape)], layer.output_shape

    def _hidden(self, name: str, inputs: int, outputs: int) -> list[Layer]:
        layer = self._dense(name, inputs, outputs, None if self._layer_norm else "relu", gain=2)
        return [layer, *self._normalisation(name, (outputs,))]

    def _dense(self, name: str, inputs: int, outputs: int, activation: str | None, gain: float) -> Layer:
        kernel = init.he(gain) if self._he else init.normal(_ORIGINAL_STD)
        names = (f"{SCOPE}/{name}/Matrix", f"{SCOPE}/{name}/bias")
        return self.add(Dense(names, inputs, outputs, activation, kernel=kernel))

    def _normalisation(self, name: str, shape: tuple[int, ...]) -> list[Layer]:
        return [self.add(LayerNormReLU(f"{SCOPE}/{name}", shape))] if self._layer_norm else []


def make_network(config: AsyncQConfig) -> QNetwork:
    """The network of a run whose settings already have the environment's shapes."""
    assert config.num_actions is not None
    return QNetwork(
        config.state_shape,
        config.num_actions,
        config.hidden_size,
        conv_filters=config.conv_filters,
        dueling=config.dueling,
        he=config.initializer == "he",
        layer_norm=config.layer_norm,
        background=config.has_background,
        torso=_own_torso(config) if config.network else None,
    )


def _own_torso(config: AsyncQConfig) -> Torso:
    shape = config.state_shape
    space = spaces.Box(0, 255, shape) if config.images else spaces.Box(-np.inf, np.inf, (math.prod(shape),))
    return own_torso(f"{SCOPE}/torso", config.network, space, config.seed, config.keras_weight_order)


def as_target(online: Arrays) -> dict[str, np.ndarray]:
    """The online network's weights, under the target network's names."""
    return {TARGET_SCOPE + name: array for name, array in online.items() if name.startswith(f"{SCOPE}/")}


def from_target(target: Arrays) -> dict[str, np.ndarray]:
    """Inverts `as_target`."""
    return {name.removeprefix(TARGET_SCOPE): array for name, array in target.items()}
