"""`--bidding`: one small network bids for each job's next task, and learns by Q-learning."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.cluster.replica import Replica
from tfdist.dl2.agents import Explorer
from tfdist.dl2.config import LearningSettings
from tfdist.dl2.decisions.actor import Decisions, TraceActor, take_action
from tfdist.dl2.decisions.exploration import Chooser, begin_slot, randint
from tfdist.dl2.decisions.folded_policy import FoldedPolicy, forget, propagate, set_input, softmax
from tfdist.dl2.losses import NEVER, Imitation, Objective
from tfdist.dl2.network import PolicyNetwork
from tfdist.dl2.simulator.cluster import BUNDLE, PS, WORKER, NodeCluster, below_cap, dominant_share, request
from tfdist.dl2.simulator.traces import Trace
from tfdist.dl2.simulator.window import CONTINUED, EMPTY, INVALID, Window, dequeue, describe_job, observe, open_window
from tfdist.jit import compiled, inner, inner_vectorised
from tfdist.nn.layers import Dense
from tfdist.nn.layout import Layout, Params
from tfdist.nn.torso import SideEffects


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


class BiddingActor(TraceActor):
    """Schedules by a bidding network. In training, `probe_rate` of the jobs first get a random allocation."""

    def prospects(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What a bidding network learns from the slot that has just closed.

        Returns:
            [jobs, 1 + kinds, rows] each job's column as it ran, then as it would be after each kind of request;
            [jobs, kinds, kinds + 1] the requests allowed after each request, and whether that one is allowed itself;
            [jobs] the logarithm of the speed at which it ran.
        """
        cluster, kinds = self.simulation.cluster, self.window.options.actions_per_job
        present = cluster.present[: cluster.now["present"]]
        columns = np.zeros((len(present), 1 + kinds, len(self.window.state)), np.float32)
        allowed = np.zeros((len(present), kinds, kinds + 1), bool)
        _look_ahead(cluster, self.window, columns, allowed)
        return columns, allowed, np.log1p(cluster.jobs["pace"][present], dtype=np.float32)

    def _decide(self, cluster: NodeCluster, policy: FoldedPolicy, rng: np.random.Generator) -> tuple[int, int]:
        probe_rate = self.training.probe_rate if self.training else 0.0
        bids = np.zeros_like(self.output)
        return _schedule(cluster, self.window, self.chooser, policy, probe_rate, bids, self.output, self._record, rng)


class Bidder(Explorer):
    """The agent of a bidding policy. It remembers how fast each job ran with what it got."""

    def _new_actor(self, trace: Trace) -> TraceActor:
        return BiddingActor(self.settings, trace, self.rng, self.settings)

    def _samples(self, decisions: Decisions, reward: float) -> dict[str, np.ndarray]:
        return dict(zip(("states", "allowed", "rewards"), self._episode.prospects(), strict=True))

    def _credit(self, rewards: np.ndarray, slot_reward: float) -> np.ndarray:
        return rewards


@compiled
def _schedule(
    cluster: NodeCluster,
    window: Window,
    chooser: Chooser,
    policy: FoldedPolicy,
    probe_rate: float,
    bids: np.ndarray,
    output: np.ndarray,
    record: Decisions,
    rng: np.random.Generator,
) -> tuple[int, int]:
    open_window(cluster, window)
    begin_slot(chooser, cluster.rules.max_tasks, rng)
    if probe_rate:
        _probe(cluster, window, probe_rate, rng)
    forget(policy)
    made, result = 0, CONTINUED
    while result == CONTINUED:
        observe(cluster, window, rng)
        _renew_bids(policy, window, bids)
        softmax(bids, output)
        result = take_action(cluster, window, chooser, output, record, made, rng)
        made += 1
    return made, made - (result == INVALID)


@inner_vectorised
def _renew_bids(policy: FoldedPolicy, window: Window, bids: np.ndarray) -> None:
    """Runs the network on each column that has changed."""
    kinds = window.options.actions_per_job
    for column in window.redrawn[: window.cursor.redrawn]:
        if window.columns[column] != EMPTY:
            for row in range(len(window.state)):
                set_input(policy, row, window.state[row, column])
            propagate(policy)
        for kind in range(kinds):
            # A bid that cannot be granted might be so high that it leaves the others no probability.
            action = kinds * column + kind
            bids[action] = policy.outputs[kind] if window.mask[action] else -np.inf


@inner
def _probe(cluster: NodeCluster, window: Window, rate: float, rng: np.random.Generator) -> None:
    """Gives some jobs a random allocation and no more, to learn what it is worth.

    Single random actions would hardly ever add up to an allocation far from the policy's own.
    """
    most = cluster.rules.max_tasks
    for place in range(window.cursor.waiting - 1, -1, -1):
        if rng.random() >= rate:
            continue
        index = window.queue[place]
        job = cluster.jobs[index]
        workers, ps = randint(rng, 1, most + 1), randint(rng, 1, most + 1)
        while job.workers < workers and request(cluster, index, WORKER):
            pass
        while cluster.rules.ps_worker and job.ps < ps and request(cluster, index, PS):
            pass
        dequeue(window, index)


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


class BidImitation(Imitation):
    """Imitation with its loss scaled by the temperature.

    Logits are divided by the temperature, which magnifies the gradients. Adam would remember their size far into RL,
    and take steps there that are too small.
    """

    def loss(self, params: Params, batch: Params, effects: SideEffects) -> tuple[tf.Tensor, Params]:
        loss, figures = super().loss(params, batch, effects)
        return self.settings.bid_temperature * loss, figures


class BidQLearning(Objective):
    """Q-learning, with targets from a copy of the weights that is renewed every `target_period` steps of the run.

    Each renewal lets a value take account of allocations that are one task further away. The steps of all agents
    count, since one of many agents takes too few of its own to learn of a fast allocation that needs many tasks.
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
