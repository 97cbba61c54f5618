"""The network's weights: their names and shapes, their initial values, and the names of every older checkpoint."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self

import numpy as np

from tfdist.errors import UserError
from tfdist.nn import initializers

UNITS = 256
FEATURE_MAP = (9, 9, 32)
FEATURES = math.prod(FEATURE_MAP)
RP_FRAMES = 3


def _layer(scope: str, name: str) -> tuple[str, str]:
    return f"net_-1/{scope}/W_{name}", f"net_-1/{scope}/b_{name}"


# Each layer is the names of its weight and its bias. `net_-1` is the shared network.
CONV1 = _layer("base_conv", "base_conv1")
CONV2 = _layer("base_conv", "base_conv2")
DENSE = _layer("base_lstm", "base_fc1")
LSTM = ("net_-1/base_lstm/basic_lstm_cell/kernel", "net_-1/base_lstm/basic_lstm_cell/bias")
POLICY = _layer("base_policy", "base_fc_p")
VALUE = _layer("base_value", "base_fc_v")
PC_DENSE = _layer("pc_deconv", "pc_fc1")
PC_VALUE = _layer("pc_deconv", "pc_deconv_v")
PC_ADVANTAGE = _layer("pc_deconv", "pc_deconv_a")
RP_DENSE = _layer("rp_fc", "rp_fc1")

_RENAMED = {
    # TensorFlow 0.12 and older
    "BasicLSTMCell/Linear/Matrix": "basic_lstm_cell/kernel",
    "BasicLSTMCell/Linear/Bias": "basic_lstm_cell/bias",
    # TensorFlow 1.0 and 1.1
    "basic_lstm_cell/weights": "basic_lstm_cell/kernel",
    "basic_lstm_cell/biases": "basic_lstm_cell/bias",
}


def current_name(name: str) -> str:
    """Today's name for a tensor in a checkpoint of any age."""
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return name


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that can differ between two UNREAL networks.

    Attributes:
        action_input: Whether the LSTM reads the previous action and reward. The earliest networks did not.
    """

    num_actions: int
    pixel_control: bool = True
    reward_prediction: bool = True
    action_input: bool = True

    @classmethod
    def of(cls, tensors: Mapping[str, np.ndarray]) -> Self:
        """Reads the architecture from weights under their current names."""
        if missing := [name for name in (POLICY[1], LSTM[0]) if name not in tensors]:
            raise UserError(f"not a whole UNREAL network: it lacks {' and '.join(missing)}")
        return cls(
            num_actions=tensors[POLICY[1]].size,
            pixel_control=PC_DENSE[0] in tensors,
            reward_prediction=RP_DENSE[0] in tensors,
            action_input=tensors[LSTM[0]].shape != (2 * UNITS, 4 * UNITS),
        )

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight's shape, in the original's order of creation."""
        shapes = {}
        for (weight, bias), shape, outputs in self._layers():
            shapes.update({weight: shape, bias: (outputs,)})
        return shapes

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Weights and biases uniform in 1 / sqrt(fan-in); the LSTM has TensorFlow's Glorot matrix and zero bias."""
        weights = {}
        for layer, shape, outputs in self._layers():
            fan_in = math.prod(shape) // outputs
            limits = (math.sqrt(6 / sum(shape)), 0.0) if layer == LSTM else (fan_in**-0.5,) * 2
            weights[layer[0]] = initializers.uniform(rng, shape, limits[0])
            weights[layer[1]] = initializers.uniform(rng, (outputs,), limits[1])
        return weights

    def _layers(self) -> list[tuple[tuple[str, str], tuple[int, ...], int]]:
        actions = self.num_actions
        lstm_rows = 2 * UNITS + (actions + 1 if self.action_input else 0)
        layers: list[tuple[tuple[str, str], tuple[int, ...], int]] = [
            (CONV1, (8, 8, 3, 16), 16),
            (CONV2, (4, 4, 16, 32), 32),
            (DENSE, (FEATURES, UNITS), UNITS),
            (LSTM, (lstm_rows, 4 * UNITS), 4 * UNITS),
            (POLICY, (UNITS, actions), actions),
            (VALUE, (UNITS, 1), 1),
        ]
        if self.pixel_control:
            layers += [
                (PC_DENSE, (UNITS, FEATURES), FEATURES),
                (PC_VALUE, (4, 4, 1, 32), 1),
                (PC_ADVANTAGE, (4, 4, actions, 32), actions),
            ]
        if self.reward_prediction:
            layers.append((RP_DENSE, (RP_FRAMES * FEATURES, 3), 3))
        return layers
