"""DL2's policy and critic, under the original's names. `decisions.folded_policy` is the policy's compiled copy."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.dl2.config import POLICY, VALUE, PolicySettings
from tfdist.errors import UserError
from tfdist.nn import init
from tfdist.nn.layers import Dense
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.network import Layer, Network, Weight, chain

# The original never ran batch normalisation in training mode, so it always divided by sqrt(variance of 1 + epsilon).
NORM_SCALE = 1 / math.sqrt(1 + 1e-5)

Shapes = Mapping[str, tuple[int, ...]]


class Norm(Layer):
    """What is left of batch normalisation: a trained scale and shift. Without a name it passes its input on."""

    def __init__(self, name: str | None, size: int) -> None:
        leaves = {"beta": init.zeros, "gamma": init.normal(0.002, mean=1.0)} if name else {}
        self.weights = {f"{name}/{leaf}": Weight((size,), initializer) for leaf, initializer in leaves.items()}

    def forward(self, x: tf.Tensor, beta: tf.Tensor | None = None, gamma: tf.Tensor | None = None) -> tf.Tensor:
        return x if gamma is None else x * (gamma * NORM_SCALE) + beta


class Block(NamedTuple):
    """A dense layer, and the scale and shift that follow its activation."""

    dense: Dense
    norm: Norm


class _StateNetwork(Network):
    """What the policy and the critic have in common. Any part but the hidden layers may be absent.

    Attributes:
        branches: One small layer for each column of the state, or for each row.
        merge_norm: The scale and shift of the branches' joined outputs.
        hidden: The main layers.
        shortcuts: One layer for each column's actions, which reads its branch and the last hidden layer; then skip's.
        width: How many numbers come out.
    """

    scope: str

    def __init__(self, settings: PolicySettings) -> None:
        super().__init__()
        self.settings = settings
        rows, columns = settings.state_shape
        units = settings.hidden_units
        names, size = [], columns
        if settings.job_central_representation:
            names, size = [f"job_{column}" for column in range(columns)], rows
        elif settings.attribute_central_representation:
            names = list(settings.inputs)
        activation = "tanh" if settings.first_layer_tanh else "relu"
        self.branches = [
            Block(self._dense(name, size, size, activation), self._norm(f"{name}_bn", size)) for name in names
        ]
        inputs = len(names) * size or self._state_inputs()
        if names:
            self.merge_norm = self._norm("merge_net_1_bn" if len(names) > 1 else "BatchNormalization", inputs)

        self.hidden = [Block(self._dense("dense_net_1", inputs, units, "relu"), self._norm("dense_net_1_bn", units))]
        for number in range(2, settings.num_fcn_layers + 1):
            name = f"dense_net_{number}"
            self.hidden.append(Block(self._dense(name, units, units, "relu"), self._norm(f"{name}bn", units)))

        self.shortcuts: list[Dense] = []
        if settings.nn_shortcut_conn:
            for column in range(columns):
                name = f"FullyConnected_{column}" if column else "FullyConnected"
                self.shortcuts.append(self._dense(name, rows + units, settings.actions_per_job))
            if settings.skip_ts:
                self.shortcuts.append(self._dense(f"FullyConnected_{columns}", units, 1))
        self.width = settings.num_actions if self.shortcuts else units

    def features(self, params: Params, states: tf.Tensor) -> tf.Tensor:
        """From [batch, rows, columns] to [batch, width]."""
        axis = 2 if self.settings.job_central_representation else 1
        branches = [chain(block, params, tf.gather(states, i, axis=axis)) for i, block in enumerate(self.branches)]
        x = self.merge_norm(params, tf.concat(branches, axis=1)) if branches else states
        for block in self.hidden:
            x = chain(block, params, x)
        if not self.shortcuts:
            return x
        sources = [*(tf.concat([branch, x], axis=1) for branch in branches), x]
        return tf.concat(
            [layer(params, source) for layer, source in zip(self.shortcuts, sources, strict=False)], axis=1
        )

    def constants(self) -> dict[str, np.ndarray]:
        """The moving statistics, which never move, but which the original's Saver expects."""
        return {
            name.removesuffix("gamma") + statistic: np.full(shape, value, np.float32)
            for name, shape in self.shapes.items()
            if name.endswith("/gamma")
            for statistic, value in (("moving_mean", 0), ("moving_variance", 1))
        }

    def take(self, checkpoint: Checkpoint) -> dict[str, np.ndarray]:
        """This network's weights out of a checkpoint, which must have them all."""
        arrays, source = checkpoint.arrays, checkpoint.path
        wanted, found = self.shapes, trained_shapes(arrays, self.scope)
        if not wanted.items() <= found.items():
            raise UserError(
                f"{source} does not fit these settings' {self.scope}. Missing: {_surplus(wanted, found)}. Unused: "
                f"{_surplus(found, wanted)}. Give the window, input and network flags that it was trained with."
                f"{checkpoint.rename_hint(wanted)}"
            )
        if any(np.any(arrays.get(name, value) != value) for name, value in self.constants().items()):
            raise UserError(f"{source} has trained batch statistics, which DL2 never has and tfdist would ignore.")
        return {name: np.asarray(arrays[name], np.float32) for name in wanted}

    def _state_inputs(self) -> int:
        return math.prod(self.settings.state_shape)

    def _initial_std(self, inputs: int, activation: str | None) -> float:
        return 0.02

    def _dense(self, name: str, inputs: int, outputs: int, activation: str | None = None) -> Dense:
        names = f"{self.scope}/{name}/W", f"{self.scope}/{name}/b"
        kernel = init.truncated_normal(self._initial_std(inputs, activation))
        return self.add(Dense(names, inputs, outputs, activation, kernel=kernel))

    def _norm(self, name: str, size: int) -> Norm:
        return self.add(Norm(f"{self.scope}/{name}" if self.settings.batch_normalization else None, size))


class PolicyNetwork(_StateNetwork):
    """Gives each action a logit. With shortcuts it has no head, since their outputs are the logits."""

    scope = POLICY

    def __init__(self, settings: PolicySettings) -> None:
        super().__init__(settings)
        self.head = self._head()

    def logits(self, params: Params, states: tf.Tensor) -> tf.Tensor:
        """[batch, actions] for [batch, rows, columns] states."""
        features = self.features(params, states)
        return self.head(params, features) if self.head else features

    def to_logits(self, outputs: np.ndarray) -> np.ndarray:
        """The logits that the head's outputs stand for. It is linear, and so applies to the head's weights as well."""
        return outputs

    def _head(self) -> Dense | None:
        return None if self.shortcuts else self._dense("policy_output", self.width, self.settings.num_actions)


class ValueNetwork(_StateNetwork):
    """The critic."""

    scope = VALUE

    def __init__(self, settings: PolicySettings) -> None:
        super().__init__(settings)
        if self.shortcuts:
            self.shortcut_norm = self._norm("merge_net_3_bn", self.width)
        self.head = self._dense("value_output", self.width, 1)

    def values(self, params: Params, states: tf.Tensor) -> tf.Tensor:
        """[batch] estimates of the reward."""
        features = self.features(params, states)
        if self.shortcuts:
            features = self.shortcut_norm(params, tf.nn.relu(features))
        return self.head(params, features)[:, 0]


def trained_shapes(arrays: Arrays, scope: str) -> Shapes:
    """The shapes of one network's weights among a checkpoint's arrays."""
    pattern = re.compile(rf"{scope}/[^/]+/(W|b|beta|gamma)")
    return {name: np.shape(array) for name, array in arrays.items() if pattern.fullmatch(name)}


def _surplus(first: Shapes, second: Shapes) -> str:
    names = [f"{name} {list(shape)}" for name, shape in first.items() if second.get(name) != shape]
    return ", ".join([*names[:6], "..."] if len(names) > 6 else names) or "nothing"
