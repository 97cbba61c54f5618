"""From a minibatch to gradients and the figures that TensorBoard shows."""

from collections.abc import Mapping

import tensorflow as tf

from tfdist.dl2 import losses, network
from tfdist.dl2.architecture import Architecture
from tfdist.dl2.config import POLICY, VALUE, LearningSettings
from tfdist.nn.layout import Params

Tensors = Mapping[str, tf.Tensor]


class Objective:
    """What one phase of training minimises."""

    def __init__(self, settings: LearningSettings, mode: str) -> None:
        self._settings = settings
        self._policy = Architecture(settings, POLICY)
        self._critic = Architecture(settings, VALUE) if mode == "RL" and settings.has_critic else None
        self._figures = self._imitation if mode == "SL" else self._bidding if settings.bidding else self._actor_critic
        # The temperature magnifies imitation's gradients, and Adam would remember their size far into RL.
        self._scale = settings.bid_temperature if settings.bidding and mode == "SL" else 1.0

    def gradients(
        self, params: Params, batch: Tensors, entropy_weight: tf.Tensor, target: Params
    ) -> tuple[Params, Tensors]:
        """The gradient for each of `params`, and the figures. Only Q-learning reads the older weights, `target`.

        The figures are `policy_loss`, and where they exist `entropy`, `value_loss`, and each sample's `errors`.
        """
        with tf.GradientTape() as tape:
            tape.watch(params)
            figures = self._figures(params, batch, entropy_weight, target)
            loss = self._scale * figures["policy_loss"] + figures.get("value_loss", 0.0)
        return tape.gradient(loss, params), figures

    def _imitation(self, params: Params, batch: Tensors, entropy_weight: tf.Tensor, target: Params) -> Tensors:
        probs = tf.nn.softmax(network.logits(self._policy, params, batch["states"]))
        return {
            "policy_loss": losses.imitation_loss(probs, batch["actions"], self._settings.sl_loss_function),
            "entropy": losses.negative_entropy(probs, self._settings.entropy_eps),
        }

    def _actor_critic(self, params: Params, batch: Tensors, entropy_weight: tf.Tensor, target: Params) -> Tensors:
        figures = {}
        if self._critic:
            baselines = network.values(self._critic, params, batch["states"])
            figures["value_loss"] = losses.value_loss(baselines, batch["rewards"])
        else:
            baselines = batch["baselines"]
        figures["errors"] = batch["rewards"] - baselines
        figures["policy_loss"], figures["entropy"] = losses.policy_loss(
            network.logits(self._policy, params, batch["states"]),
            batch["probs"],
            batch["actions"],
            figures["errors"] * batch["weights"],
            entropy_weight,
            self._settings.entropy_eps,
            self._settings.corrected,
        )
        return figures

    def _bidding(self, params: Params, batch: Tensors, entropy_weight: tf.Tensor, target: Params) -> Tensors:
        columns, kinds = batch["states"], self._settings.actions_per_job
        values = network.job_values(self._policy, params, columns[:, 0])
        following = network.job_values(self._policy, target, tf.reshape(columns[:, 1:], [-1, columns.shape[2]]))
        costs = self._settings.task_cost * tf.constant([1.0, 1.0, 2.0][:kinds])
        next_values = tf.reshape(following, [-1, kinds, kinds + 1])
        loss, errors = losses.bidding_loss(values, next_values, batch["allowed"], batch["rewards"], costs)
        return {"policy_loss": loss, "errors": errors}
