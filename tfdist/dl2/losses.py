"""DL2's losses, and the objective that each phase of training builds from them.

Probabilities and logits are [batch, actions], and everything else is [batch]. An objective, once it has its settings
and its policy, is the loss of a `Learner`.
"""

import tensorflow as tf

from tfdist.cluster.replica import Replica
from tfdist.dl2.config import LearningSettings
from tfdist.dl2.network import NEVER, BiddingNetwork, PolicyNetwork, ValueNetwork
from tfdist.nn.layout import Layout, Params
from tfdist.nn.torso import SideEffects
from tfdist.rl.losses import clipped_surrogate, squared_error

_CLIP_RANGE = 0.2


def negative_entropy(probs: tf.Tensor, epsilon: float) -> tf.Tensor:
    """What the original logs as entropy: the mean of y ln(y + epsilon) over the batch and over the actions."""
    return tf.reduce_mean(probs * tf.math.log(probs + epsilon))


def imitation_loss(probs: tf.Tensor, actions: tf.Tensor, function: str) -> tf.Tensor:
    """The distance from the teacher's actions. An action of -1 stands for a label of all zeros."""
    labels = tf.one_hot(actions, probs.shape[1])
    if function == "Cross_Entropy":
        return -tf.reduce_mean(tf.reduce_sum(labels * tf.math.log(tf.clip_by_value(probs, 1e-10, 1)), axis=1))
    return tf.reduce_mean((tf.square if function == "Mean_Square" else tf.abs)(probs - labels))


def policy_loss(
    logits: tf.Tensor,
    stored_probs: tf.Tensor,
    actions: tf.Tensor,
    advantages: tf.Tensor,
    entropy_weight: tf.Tensor,
    entropy_epsilon: float,
    corrected: bool,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The policy's loss, with its entropy bonus; and the negative entropy.

    The original minimises -advantage ln y[action], where y is what was stored with the action, and sends the gradient
    through the current network. Nothing then tells it how far it has moved, and it ends up deterministic. `corrected`
    takes y from the current network, under the stored mask, and uses PPO's loss, which stops pushing an action once
    its probability is far from the stored one.
    """
    stored = tf.where(stored_probs > 0, tf.math.log(stored_probs), NEVER)
    chosen, advantages = tf.one_hot(actions, logits.shape[1]), tf.stop_gradient(advantages)
    if corrected:
        log_probs = tf.nn.log_softmax(tf.where(stored_probs > 0, logits, NEVER))
        new, old = (tf.reduce_sum(chosen * each, axis=1) for each in (log_probs, stored))
        # Rewards follow the number of running jobs, so the critic's errors have no steady scale or centre.
        standardised = (advantages - tf.reduce_mean(advantages)) / (tf.math.reduce_std(advantages) + 1e-8)
        losses = clipped_surrogate(new, old, standardised, _CLIP_RANGE)
    else:
        # Equal to the stored logarithms, but with the derivative of the logits.
        log_probs = tf.nn.log_softmax(stored + (logits - tf.stop_gradient(logits)))
        losses = -advantages * tf.reduce_sum(chosen * log_probs, axis=1)
    entropy = negative_entropy(tf.exp(log_probs), entropy_epsilon)
    return tf.reduce_mean(losses) + entropy_weight * entropy, entropy


def imitation_objective(
    settings: LearningSettings, policy: PolicyNetwork | BiddingNetwork, params: Params, batch: Params, _: SideEffects
) -> tuple[tf.Tensor, Params]:
    """Supervised learning (SL) of the teacher's actions."""
    probs = tf.nn.softmax(policy.logits(params, batch["states"]))
    loss = imitation_loss(probs, batch["actions"], settings.sl_loss_function)
    # Bids are divided by the temperature, which magnifies the gradients. Unless the loss is scaled back, Adam remembers
    # their size far into RL, and takes steps there that are too small.
    scale = settings.bid_temperature if settings.bidding else 1.0
    return scale * loss, {"policy_loss": loss, "entropy": negative_entropy(probs, settings.entropy_eps)}


def actor_critic_objective(
    settings: LearningSettings, policy: PolicyNetwork, params: Params, batch: Params, _: SideEffects
) -> tuple[tf.Tensor, Params]:
    """The original's RL. The critic predicts a decision's own reward, with no bootstrapping."""
    figures = {}
    if settings.has_critic:
        baselines = ValueNetwork(settings).values(params, batch["states"])
        figures["value_loss"] = tf.reduce_mean(squared_error(baselines, batch["rewards"]))
    else:
        baselines = batch["baselines"]
    figures["errors"] = batch["rewards"] - baselines
    figures["policy_loss"], figures["entropy"] = policy_loss(
        policy.logits(params, batch["states"]),
        batch["probs"],
        batch["actions"],
        figures["errors"] * batch["weights"],
        batch["entropy_weight"],
        settings.entropy_eps,
        settings.corrected,
    )
    return figures["policy_loss"] + figures.get("value_loss", 0.0), figures


# An error of more than about 5% in speed counts linearly, so that one failed measurement does not distort the estimates
# for similar allocations.
_HUBER_DELTA = 0.05


class BidQLearning:
    """Q-learning, with targets from a copy of the weights that is renewed every `target_period` steps of the run.

    Each renewal lets a value take account of allocations that are one task further away. The steps of all agents
    count, since one of many agents takes too few of its own to learn of a fast allocation that needs many tasks.
    """

    def __init__(self, settings: LearningSettings, policy: BiddingNetwork) -> None:
        self.settings, self.policy = settings, policy
        self._layout = Layout(policy.blank_weights())
        self._target = tf.Variable(tf.zeros(policy.size), trainable=False)
        self._age = settings.target_period

    def before_step(self, policy: Replica, run_steps: int) -> None:
        """Called outside the compiled update. The run advances by `run_steps` while this agent takes one."""
        if self._age >= self.settings.target_period:
            self._target.assign(policy.weights)
            self._age = 0
        self._age += run_steps

    def loss(self, params: Params, batch: Params, effects: SideEffects) -> tuple[tf.Tensor, Params]:
        columns, kinds = batch["states"], self.settings.actions_per_job
        values = self.policy.job_values(params, columns[:, 0])
        following = self.policy.job_values(self._layout.unpack(self._target.read_value()), columns[:, 1:])
        next_values = tf.reshape(following, [-1, kinds, kinds + 1])
        costs = self.settings.task_cost * tf.constant([1.0, 1.0, 2.0][:kinds])
        loss, errors = bidding_loss(values, next_values, batch["allowed"], batch["rewards"], costs)
        return loss, {"policy_loss": loss, "errors": errors}


def bidding_loss(
    values: tf.Tensor, next_values: tf.Tensor, allowed: tf.Tensor, rewards: tf.Tensor, costs: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Q-learning on one job's choice between another task and running as it is.

    Q(s, run) -> reward
    Q(s, request) -> max over a of Q(s + request, a) - cost(request)

    Args:
        values: [batch, kinds + 1] Q of each kind of request and, last, of running.
        next_values: [batch, kinds, kinds + 1] Q after each request.
        allowed: [batch, kinds, kinds + 1] what the cap on tasks allows after each request; nothing if it forbids that.
        rewards: The log speeds at which the jobs ran.
        costs: [kinds] the price of each request.

    Returns:
        The Huber loss, and each sample's error in log speed.
    """
    best = tf.reduce_max(tf.where(allowed, next_values, NEVER), axis=2) - costs
    errors = tf.stop_gradient(tf.concat([best, rewards[:, None]], axis=1)) - values
    errors = tf.where(tf.pad(allowed[:, :, -1], [[0, 0], [0, 1]], constant_values=True), errors, 0.0)
    inner = tf.minimum(tf.abs(errors), _HUBER_DELTA)
    return tf.reduce_mean(inner * (tf.abs(errors) - inner / 2)) / _HUBER_DELTA, errors[:, -1]
