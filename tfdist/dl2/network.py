"""DL2's policy and critic, under the original's names. `decisions.folded_policy` is the policy's compiled copy."""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.dl2.config import POLICY, VALUE, PolicySettings
from tfdist.nn import init
from tfdist.nn.layers import Dense
from tfdist.nn.layout import Params
from tfdist.nn.network import Layer, Network, Weight, chain

# The original never ran batch normalisation in training mode, so it always divided by sqrt(variance of 1 + epsilon).
NORM_SCALE = 1 / math.sqrt(1 + 1e-5)
# A logit that gives no probability. It is finite so that gradients are finite too.
NEVER = -1e9
# The original's Saver expects these beside each scale and shift, although they never move.
MOVING_STATISTICS = {"moving_mean": 0, "moving_variance": 1}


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
        inputs = len(names) * size or (rows if settings.bidding else rows * columns)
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
        """The `MOVING_STATISTICS` of every layer."""
        return {
            name.removesuffix("gamma") + statistic: np.full(shape, value, np.float32)
            for name, shape in self.shapes.items()
            if name.endswith("/gamma")
            for statistic, value in MOVING_STATISTICS.items()
        }

    def _dense(self, name: str, inputs: int, outputs: int, activation: str | None = None) -> Dense:
        names = f"{self.scope}/{name}/W", f"{self.scope}/{name}/b"
        # The original starts every layer at 0.02. A bidding network's hidden layers have He's scale.
        kernel = init.truncated_normal(math.sqrt(2 / inputs) if self.settings.bidding and activation else 0.02)
        return self.add(Dense(names, inputs, outputs, activation, kernel=kernel))

    def _norm(self, name: str, size: int) -> Norm:
        return self.add(Norm(f"{self.scope}/{name}" if self.settings.batch_normalization else None, size))


class PolicyNetwork(_StateNetwork):
    """Gives each action a logit. With shortcuts it has no head, since their outputs are the logits."""

    scope = POLICY

    def __init__(self, settings: PolicySettings) -> None:
        super().__init__(settings)
        self.head = None if self.shortcuts else self._dense("policy_output", self.width, settings.num_actions)

    def logits(self, params: Params, states: tf.Tensor) -> tf.Tensor:
        """[batch, actions] for [batch, rows, columns] states."""
        features = self.features(params, states)
        return self.head(params, features) if self.head else features


class BiddingNetwork(_StateNetwork):
    """The policy of `--bidding`. It reads each job's column by itself, so its weights fit any window."""

    scope = POLICY

    def __init__(self, settings: PolicySettings) -> None:
        super().__init__(settings)
        self.head = self._dense("bid_output", self.width, settings.actions_per_job + 1)

    def job_values(self, params: Params, jobs: tf.Tensor) -> tf.Tensor:
        """For each column, the best log speed within reach after each kind of request; last, its log speed as it is."""
        return self.head(params, self.features(params, jobs))

    def to_logits(self, outputs: Any) -> Any:
        """The bids that `job_values` stand for. It is linear, and so applies to the head's weights as well."""
        return (outputs[..., :-1] - outputs[..., -1:]) / self.settings.bid_temperature

    def logits(self, params: Params, states: tf.Tensor) -> tf.Tensor:
        """Each job's bids for its actions, and then 0 for skip."""
        jobs = tf.reshape(tf.transpose(states, [0, 2, 1]), [-1, self.settings.state_shape[0]])
        bids = self.to_logits(self.job_values(params, jobs))
        bids = tf.where(tf.reduce_any(jobs != 0, axis=1, keepdims=True), bids, NEVER)
        return tf.pad(tf.reshape(bids, [-1, self.settings.num_actions - 1]), [[0, 0], [0, 1]])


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


def network_of(settings: PolicySettings, scope: str = POLICY) -> Any:
    """The policy network that the flags choose, or the critic."""
    if scope == VALUE:
        return ValueNetwork(settings)
    return BiddingNetwork(settings) if settings.bidding else PolicyNetwork(settings)
