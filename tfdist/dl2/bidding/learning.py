"""How a bidding network learns."""

import tensorflow as tf

from tfdist.cluster.replica import Replica
from tfdist.dl2.bidding.network import BiddingNetwork
from tfdist.dl2.config import LearningSettings
from tfdist.dl2.learning.objectives import Imitation, Objective
from tfdist.dl2.losses import NEVER
from tfdist.nn.layout import Layout, Params

# An error of more than about 5% in speed counts linearly, so that a failed measurement does not bend its neighbours.
_HUBER_DELTA = 0.05


class BidImitation(Imitation):
    """The temperature magnifies imitation's gradients, and Adam would remember their size far into RL."""

    def loss(self, params: Params, batch: Params, entropy_weight: tf.Tensor) -> tuple[tf.Tensor, Params]:
        loss, figures = super().loss(params, batch, entropy_weight)
        return self.settings.bid_temperature * loss, figures


class QLearning(Objective):
    """Its targets come from a copy of the weights that is renewed every `target_period` steps of the run.

    Each renewal carries values one task further. So an agent that counted only its own steps would, as one of many,
    end the run before it had seen the distant peaks.
    """

    policy: BiddingNetwork

    def __init__(self, settings: LearningSettings, policy: BiddingNetwork) -> None:
        super().__init__(settings, policy)
        self._layout = Layout(policy.blank_weights())
        self._target = tf.Variable(tf.zeros(policy.size), trainable=False)
        self._age = settings.target_period

    def before_step(self, policy: Replica, run_steps: int) -> None:
        if self._age >= self.settings.target_period:
            self._target.assign(policy.weights)
            self._age = 0
        self._age += run_steps

    def loss(self, params: Params, batch: Params, entropy_weight: tf.Tensor) -> tuple[tf.Tensor, Params]:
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
