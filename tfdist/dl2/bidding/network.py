"""The bidding network."""

import math
from typing import Any

import tensorflow as tf

from tfdist.dl2.losses import NEVER
from tfdist.dl2.network import PolicyNetwork
from tfdist.nn.layers import Dense
from tfdist.nn.layout import Params


class BiddingNetwork(PolicyNetwork):
    """Reads each column of the state by itself, so its weights fit any window. A job's bids are its actions' logits."""

    head: Dense

    def job_values(self, params: Params, jobs: tf.Tensor) -> tf.Tensor:
        """For each column, the best log speed within reach after each kind of request; last, its log speed as it is."""
        return self.head(params, self.features(params, jobs))

    def to_logits(self, outputs: Any) -> Any:
        return (outputs[..., :-1] - outputs[..., -1:]) / self.settings.bid_temperature

    def logits(self, params: Params, states: tf.Tensor) -> tf.Tensor:
        """The jobs' bids, and then 0 for skip."""
        jobs = tf.reshape(tf.transpose(states, [0, 2, 1]), [-1, self._state_inputs()])
        bids = self.to_logits(self.job_values(params, jobs))
        bids = tf.where(tf.reduce_any(jobs != 0, axis=1, keepdims=True), bids, NEVER)
        return tf.pad(tf.reshape(bids, [-1, self.settings.num_actions - 1]), [[0, 0], [0, 1]])

    def _state_inputs(self) -> int:
        return self.settings.state_shape[0]

    def _initial_std(self, inputs: int, activation: str | None) -> float:
        return math.sqrt(2 / inputs) if activation else super()._initial_std(inputs, activation)

    def _head(self) -> Dense:
        return self._dense("bid_output", self.width, self.settings.actions_per_job + 1)
