"""How `--bidding` learns: the samples that its agent collects, and Q-learning on them."""

import numpy as np
import tensorflow as tf

from tfdist.cluster.replica import Replica
from tfdist.dl2.agents import Explorer
from tfdist.dl2.config import LearningSettings
from tfdist.dl2.decisions.actor import Decisions
from tfdist.dl2.network import NEVER, BiddingNetwork
from tfdist.dl2.simulator.cluster import BUNDLE, PS, WORKER, NodeCluster, below_cap, dominant_share
from tfdist.dl2.simulator.window import Window, describe_job
from tfdist.jit import compiled
from tfdist.nn.layout import Layout, Params
from tfdist.nn.torso import SideEffects


def prospects(cluster: NodeCluster, window: Window) -> dict[str, np.ndarray]:
    """What a bidding network learns from the slot that has just closed.

    Returns:
        states: [jobs, 1 + kinds, rows] each job's column as it ran, then as it would be after each kind of request;
        allowed: [jobs, kinds, kinds + 1] the requests allowed after each request, and whether that one is itself;
        rewards: [jobs] the logarithm of the speed at which it ran.
    """
    present, kinds = cluster.present[: cluster.now["present"]], window.options.actions_per_job
    columns = np.zeros((len(present), 1 + kinds, len(window.state)), np.float32)
    allowed = np.zeros((len(present), kinds, kinds + 1), bool)
    _look_ahead(cluster, window, columns, allowed)
    return {"states": columns, "allowed": allowed, "rewards": np.log1p(cluster.jobs["pace"][present], dtype=np.float32)}


class Bidder(Explorer):
    """The agent of a bidding policy. It remembers how fast each job ran with what it got."""

    def _samples(self, decisions: Decisions, reward: float) -> dict[str, np.ndarray]:
        return prospects(self._episode.simulation.cluster, self._episode.window)

    def _credit(self, rewards: np.ndarray, slot_reward: float) -> np.ndarray:
        return rewards


@compiled
def _look_ahead(cluster: NodeCluster, window: Window, columns: np.ndarray, allowed: np.ndarray) -> None:
    rules, kinds = cluster.rules, window.options.actions_per_job
    for row in range(len(columns)):
        index = cluster.present[row]
        job = cluster.jobs[index]
        workers, ps = job.workers, job.ps
        for kind in range(-1, kinds):
            if kind < 0 or below_cap(rules, job, kind):
                job.workers += kind in (WORKER, BUNDLE)
                job.ps += kind in (PS, BUNDLE)
                window.shares[index] = dominant_share(cluster, job)
                describe_job(cluster, window, index, columns[row, 1 + kind])
                for following in range(kinds + 1 if kind >= 0 else 0):
                    allowed[row, kind, following] = following == kinds or below_cap(rules, job, following)
                job.workers, job.ps = workers, ps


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
