"""From a minibatch to gradients and the figures that TensorBoard shows."""

import abc

import tensorflow as tf

from tfdist.cluster.replica import Replica
from tfdist.dl2 import losses
from tfdist.dl2.config import LearningSettings
from tfdist.dl2.network import PolicyNetwork, ValueNetwork
from tfdist.nn.layout import Params
from tfdist.rl.losses import squared_error


class Objective(abc.ABC):
    """What one phase of training minimises."""

    def __init__(self, settings: LearningSettings, policy: PolicyNetwork) -> None:
        self.settings, self.policy = settings, policy

    def before_step(self, policy: Replica, run_steps: int) -> None:  # noqa: B027
        """Called outside the compiled update. The run advances by `run_steps` while this agent takes one."""

    def gradients(self, params: Params, batch: Params, entropy_weight: tf.Tensor) -> tuple[Params, Params]:
        """The gradient for each of `params`, and the figures."""
        with tf.GradientTape() as tape:
            tape.watch(params)
            loss, figures = self.loss(params, batch, entropy_weight)
        return tape.gradient(loss, params), figures

    @abc.abstractmethod
    def loss(self, params: Params, batch: Params, entropy_weight: tf.Tensor) -> tuple[tf.Tensor, Params]:
        """The loss, and the figures: `policy_loss`, and any of `entropy`, `value_loss` and each sample's `errors`."""


class Imitation(Objective):
    """SL."""

    def loss(self, params: Params, batch: Params, entropy_weight: tf.Tensor) -> tuple[tf.Tensor, Params]:
        probs = tf.nn.softmax(self.policy.logits(params, batch["states"]))
        loss = losses.imitation_loss(probs, batch["actions"], self.settings.sl_loss_function)
        return loss, {"policy_loss": loss, "entropy": losses.negative_entropy(probs, self.settings.entropy_eps)}


class ActorCritic(Objective):
    """RL. The critic predicts a decision's own reward, with no bootstrapping."""

    def loss(self, params: Params, batch: Params, entropy_weight: tf.Tensor) -> tuple[tf.Tensor, Params]:
        settings, figures = self.settings, {}
        if settings.has_critic:
            baselines = ValueNetwork(settings).values(params, batch["states"])
            figures["value_loss"] = tf.reduce_mean(squared_error(baselines, batch["rewards"]))
        else:
            baselines = batch["baselines"]
        figures["errors"] = batch["rewards"] - baselines
        figures["policy_loss"], figures["entropy"] = losses.policy_loss(
            self.policy.logits(params, batch["states"]),
            batch["probs"],
            batch["actions"],
            figures["errors"] * batch["weights"],
            entropy_weight,
            settings.entropy_eps,
            settings.corrected,
        )
        return figures["policy_loss"] + figures.get("value_loss", 0.0), figures
