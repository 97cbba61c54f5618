"""IMPALA. Actors fill a queue with sequences, and the learner takes one update on each batch of them."""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.cluster.groups import Group
from tfdist.cluster.worker import WorkerContext
from tfdist.impala.config import ImpalaConfig, ImpalaModelConfig
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.optimizers import Adam
from tfdist.nn.torso import SideEffects
from tfdist.rl import gaps, losses
from tfdist.rl.actor_critic.network import STARTS
from tfdist.rl.actor_critic.trainer import ActorCriticModel, ActorCriticSystem, ActorCriticWorker, Prediction
from tfdist.rl.actor_learner import ActorLearnerSystem, ActorLearnerWorker, Pace, Queue
from tfdist.rl.agent import environment, moments
from tfdist.rl.agent.network import STATES
from tfdist.rl.agent.system import MOMENTS, WEIGHTS
from tfdist.rl.data_parallel import SampleMoments
from tfdist.rl.trajectory import Trajectory
from tfdist.settings import Sources

_LEAST_UPDATES = 1500  # A run that would have fewer gets smaller batches,
_LEAST_SEQUENCES = 4  # down to this many sequences.


class ImpalaWorker(ActorCriticWorker[ImpalaConfig], ActorLearnerWorker[ImpalaConfig]):
    """A sequence has a row for each step, and one more, which is not `VALID`, for the state to bootstrap from."""

    def __init__(self, config: ImpalaConfig, context: WorkerContext, system: ActorCriticSystem[ImpalaConfig]) -> None:
        super().__init__(config, context, system)
        self.start_playing(functools.partial(environment.make_for_network, config), self._policy, 2 * config.lstm_size)
        self.sequence_length = config.rollout_steps + 1
        self.learner = context.closing(self.new_learner())
        self._targets: np.ndarray | None = None  # The last update's, once there has been a reward.

    def message(self, trajectory: Trajectory) -> dict[str, Any]:
        final_values = np.zeros(trajectory.ends.shape, np.float32)
        if finals := trajectory.finals:  # After a time limit the task would have gone on from its last observation.
            final_values[trajectory.truncated] = self._predict(finals.observations, finals.state)[1]
        self.refresh_policy()
        steps = {
            "old_heads": trajectory.outputs["old_heads"],
            "actions": trajectory.outputs["actions"],
            "rewards": trajectory.rewards.astype(np.float32),
            "ends": trajectory.ends,
            "final_values": final_values,
            "versions": np.full(final_values.shape, self.updates),
            gaps.VALID: trajectory.valid,
        }
        rows = {name: np.concatenate([x, np.zeros_like(x[:1])]) for name, x in steps.items()}
        rows |= environment.as_inputs(trajectory.observations, self.config)
        if self.config.discrete:
            everything = np.ones(rows["old_heads"].shape, bool)
            rows[environment.MASKS] = everything if trajectory.masks is None else trajectory.masks
        if trajectory.states is not None:
            rows |= {STATES: trajectory.states, STARTS: np.roll(rows["ends"], 1, axis=0)[..., None].astype(np.float32)}
        return {name: x.swapaxes(0, 1) for name, x in rows.items()}

    def delivered_steps(self, trajectory: Trajectory) -> int:
        return trajectory.valid.size  # The steps of an empty row take up room in a batch too.

    def new_buffer(self) -> Queue:
        return Queue()

    def backlog(self) -> int:
        return len(self.buffer) * self.config.rollout_steps - self.config.extra_lag * self.config.batch_steps

    def update(self, updates: int, learning_rate: float) -> dict[str, Any]:
        config, lags = self.config, []
        for update in range(self.updates, self.updates + updates):
            sequences = self.buffer.take(config.batch_sequences)
            lags.append(max(update - sequences.pop("versions")[:, 0].mean(), 0))  # A lost ps sets the count back.
            batch = {name: x.reshape(-1, *x.shape[2:]) for name, x in sequences.items()}
            # Only an update reveals its targets, so their moments are one update late. Up to the first reward they are
            # of rewards alone, since that reward would otherwise be divided by a deviation of 0.
            if (targets := self._targets) is None:
                discounts = np.where(batch["ends"] | ~batch[gaps.VALID], 0, config.gamma)
                targets = losses.discounted_returns(batch["rewards"], discounts, np.zeros(()))[batch[gaps.VALID]]
            numbers = {name: batch[name] for name in batch.keys() & {environment.NUMBERS}}
            measured = moments.measured({**gaps.real_rows(numbers, batch), "returns": targets})
            rollout = {name: SampleMoments.of(array) for name, array in measured.items()}
            self.follow_moments(rollout, seen=update * config.batch_steps)
            scalars = self.learner.update(batch, learning_rate)
            revealed = scalars.pop("targets")[batch[gaps.VALID]]
            self._targets = revealed if targets.any() else None
        return {**scalars, "train/policy_lag": np.mean(lags)}

    def objective(self, params: Params, batch: Params, effects: SideEffects) -> tuple[tf.Tensor, Params]:
        """Adds V-trace's `returns` and `advantages` to the batch, and the actors' `old_log_probs`."""
        config, length = self.config, self.sequence_length
        heads, values, _ = self.network(params, batch, length, effects)
        new, old = (
            tf.stop_gradient(self.distribution.log_prob(x, batch["actions"])) for x in (heads, batch["old_heads"])
        )

        def by_time(rows: tf.Tensor) -> tf.Tensor:
            return tf.transpose(tf.reshape(rows, [-1, length]))

        def by_row(steps: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.transpose(tf.pad(steps, [(0, 1), (0, 0)])), [-1])

        log_ratios = new - old if config.vtrace else tf.zeros_like(old)
        r_t, ends, finals, log_ratios_t = (
            by_time(x)[:-1] for x in (batch["rewards"], batch["ends"], batch["final_values"], log_ratios)
        )
        v = by_time(tf.stop_gradient(values))
        v_tp1 = tf.where(ends, finals, v[1:])
        traced = losses.vtrace(r_t, v[:-1], v_tp1, log_ratios_t, config.gamma, config.gae_lambda, ends)
        returns, advantages = map(by_row, traced)
        _, std = moments.mean_and_std(params, moments.RETURNS)
        batch = {**batch, "returns": returns, "advantages": advantages / std, "old_log_probs": old}
        loss, report = self.system.loss(*self.prediction(params, batch, heads, values))
        return loss, {**report, "targets": returns}


class ImpalaModel(ActorCriticModel):
    """A checkpoint of `tfdist impala`."""

    system = "impala"
    config_class = ImpalaModelConfig


class IMPALA(ActorLearnerSystem[ImpalaConfig], ActorCriticSystem[ImpalaConfig]):
    """Every step is learnt from once, some updates after it was taken."""

    name = "impala"
    config_class = ImpalaConfig
    worker_class = ImpalaWorker
    model_class = ImpalaModel
    policy_groups = (WEIGHTS, MOMENTS)

    @classmethod
    def derive(cls, config: ImpalaConfig, checkpoint: Checkpoint | None, sources: Sources[Any]) -> ImpalaConfig:
        size = max(config.total_steps // _LEAST_UPDATES, _LEAST_SEQUENCES * config.rollout_steps)
        return sources.fill(super().derive(config, checkpoint, sources), batch_size=min(size, config.batch_size))

    @classmethod
    def trained_group(cls, config: ImpalaConfig, weights: Arrays) -> Group:
        return Group(WEIGHTS, weights, Adam(epsilon=config.adam_epsilon))

    def pace(self) -> Pace:
        most = max(4, math.ceil(self.config.envs_per_worker / self.config.batch_sequences))
        return Pace(self.config.batch_steps, least=1, most=most, slack=2 * most)

    def loss(self, batch: Params, new: Prediction) -> tuple[tf.Tensor, Params]:
        """Beside the other samples, the batch has `old_log_probs`. Its `advantages` lack the step's own ratio."""
        config, advantages = self.config, batch["advantages"]
        if config.loss == "ppo":
            mean, variance = tf.nn.moments(advantages, axes=[0])
            standardised = (advantages - mean) / (tf.sqrt(variance) + 1e-10)
            terms = losses.clipped_surrogate(new.log_probs, batch["old_log_probs"], standardised, config.clip_range)
        else:
            rho = losses.truncated_ratios(new.log_probs - batch["old_log_probs"]) if config.vtrace else 1.0
            terms = -rho * advantages * new.log_probs
        policy, entropy = tf.reduce_mean(terms), tf.reduce_mean(new.entropies)
        value = tf.reduce_mean(losses.squared_error(new.values, batch["returns"]))
        report = {"loss/policy": policy, "loss/value": value, "policy/entropy": entropy}
        return policy + config.value_weight * value - config.entropy_weight * entropy, report
