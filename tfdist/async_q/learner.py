"""A worker's two networks: Q values for its actors, and the update of its copy of the weights."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.async_q import losses
from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.network import TARGET_SCOPE, QNetwork
from tfdist.cluster.replica import Replica
from tfdist.nn.compiling import Compiler, fused
from tfdist.nn.layout import Params


class Batch(NamedTuple):
    """Transitions from the states at t - 1 to those at t. The discount is 0 where nothing follows."""

    s_tm1: np.ndarray
    a_tm1: np.ndarray
    r_t: np.ndarray
    discount_t: np.ndarray
    s_t: np.ndarray


class Learner:
    """Learns with the online replica, towards the target replica's values.

    Attributes:
        q_values: From a batch of states to the online network's Q values.
    """

    def __init__(self, config: AsyncQConfig, online: Replica, target: Replica) -> None:
        self._double_q, self._clip_norm = config.double_q, config.clip_norm
        self._online, self._target = online, target
        self._network = QNetwork.of(config)
        self._compiler = Compiler(self._network, config.kernels)
        self.q_values = self._compiler.predictor(self._network, online.snapshot, keep=True)
        self._compiled_update = self._compiler.on_arrays(self._update)

    def update(self, batch: Batch, learning_rate: float) -> tuple[float, float]:
        """Takes one step of the optimiser. Returns the loss and the mean Q value.

        The batch's `s_tm1` are the states that `q_values` has been given since the last update. The weights have not
        changed in between, so the pass that chose the actions is the very pass that the gradient needs.
        """
        activations = self.q_values.activations()
        self.q_values.refresh()
        loss, mean_q = self._compiled_update(batch, activations, np.float32(learning_rate))
        return float(loss), float(mean_q)

    def _update(
        self, batch: Batch, activations: Mapping[int, tf.Tensor], learning_rate: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        network, online = self._network, self._online.params()
        target = {name.removeprefix(TARGET_SCOPE): weight for name, weight in self._target.params().items()}
        q_t = network(target, batch.s_t)
        selector_t = network(online, batch.s_t) if self._double_q else q_t
        targets = losses.one_step_targets(batch.r_t, batch.discount_t, q_t, selector_t)
        with tf.GradientTape() as tape, self._compiler.reusing(activations):
            tape.watch(online)
            q_tm1 = network(online, batch.s_tm1)
            loss = losses.q_loss(q_tm1, batch.a_tm1, targets)
        self._apply(tape.gradient(loss, online), learning_rate)
        return loss, tf.reduce_mean(q_tm1)

    @fused
    def _apply(self, gradients: Params, learning_rate: tf.Tensor) -> None:
        """Like the original, it clips each variable's gradient on its own."""
        clipped = {name: tf.clip_by_norm(gradient, self._clip_norm) for name, gradient in gradients.items()}
        self._online.apply(clipped, learning_rate)
