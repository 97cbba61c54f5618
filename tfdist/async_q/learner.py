"""A worker's networks: Q values for its actors and for their targets, and the update of its copy of the weights."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.async_q import losses
from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.network import from_target, make_network
from tfdist.cluster.replica import Replica
from tfdist.nn.compiler import Compiler, fused
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.torso import SideEffects


class Batch(NamedTuple):
    """States, the actions taken in them, and the targets for their values."""

    s_tm1: np.ndarray
    a_tm1: np.ndarray
    targets: np.ndarray


class Learner:
    """Moves the online replica's Q values towards targets.

    Attributes:
        acting_q: From a batch of states to the online network's Q values, for choosing the rollout's actions.
        online_q: The same, for any other states.
        target_q: The target network's. Without one, it is `online_q`.
    """

    def __init__(
        self,
        config: AsyncQConfig,
        online: Replica,
        target: Replica | None,
        untrained: Replica | None = None,
        rng: np.random.Generator | None = None,
    ) -> None:
        """`untrained` holds the weights of a user's torso that no gradient trains, and `rng` seeds its noise."""
        self._clip_norm, self._online, self._untrained = config.clip_norm, online, untrained
        self._network = network = make_network(config)
        self._compiler = compiler = Compiler(network, config.kernels, rng)
        self.acting_q = compiler.predictor(network, self._snapshot, keep=config.updates_per_rollout == 1)
        self.online_q = compiler.predictor(network, self._snapshot)
        self.target_q = compiler.predictor(network, lambda: from_target(target.snapshot())) if target else self.online_q
        self._compiled_update = compiler.on_arrays(self._update)

    def synchronise(self) -> None:
        """Takes up what the replicas have pulled."""
        for predictor in (self.acting_q, self.online_q, self.target_q):
            predictor.refresh()

    def update(self, batch: Batch, learning_rate: float) -> tuple[float, float]:
        """Takes one step of the optimiser. Returns the loss and the mean Q value.

        If a rollout makes one update, `s_tm1` are the states that `acting_q` has been given since the last. The weights
        have not changed in between, so the pass that chose the actions is the very pass that the gradient needs.
        """
        activations = self.acting_q.activations()
        self.acting_q.refresh()
        self.online_q.refresh()
        loss, mean_q = self._compiled_update(batch, activations, np.float32(learning_rate))
        return float(loss), float(mean_q)

    def _snapshot(self) -> Arrays:
        return self._online.snapshot() | (self._untrained.snapshot() if self._untrained else {})

    def _update(
        self, batch: Batch, activations: Mapping[int, tf.Tensor], learning_rate: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        params, effects = self._online.params(), SideEffects()
        untrained = self._untrained.params() if self._untrained else {}
        with tf.GradientTape() as tape, self._compiler.reusing(activations):
            tape.watch(params)
            q_tm1 = self._network(params | untrained, batch.s_tm1, effects)
            loss = losses.q_loss(q_tm1, batch.a_tm1, batch.targets) + effects.penalty
        if self._untrained:
            self._untrained.assign(effects.updates)
        self._apply(tape.gradient(loss, params, unconnected_gradients="zero"), learning_rate)
        return loss, tf.reduce_mean(q_tm1)

    @fused
    def _apply(self, gradients: Params, learning_rate: tf.Tensor) -> None:
        """Like the original, it clips each variable's gradient on its own."""
        clipped = {name: tf.clip_by_norm(gradient, self._clip_norm) for name, gradient in gradients.items()}
        self._online.apply(clipped, learning_rate)
