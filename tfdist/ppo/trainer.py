"""PPO (Schulman et al. 2017, arXiv 1707.06347).

In an iteration every worker collects a rollout, and then all of them learn from it together, or one does. With
`--learners=overlap` there are no iterations, but actors and a learner, whose queue holds one rollout.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.cluster.collectives import Peers
from tfdist.cluster.groups import Group
from tfdist.cluster.worker import WorkerContext
from tfdist.console import log
from tfdist.envs.wrappers import normalisation
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.optimizers import Adam
from tfdist.nn.torso import SideEffects
from tfdist.ppo.config import PPOConfig, PPOModelConfig
from tfdist.rl import data_parallel, episodes, gaps
from tfdist.rl.actor_critic.network import ActorCritic
from tfdist.rl.actor_critic.trainer import ActorCriticModel, ActorCriticSystem, ActorCriticWorker, Prediction
from tfdist.rl.actor_learner import ActorLearnerWorker, Pace, Pacer, Queue
from tfdist.rl.agent import moments
from tfdist.rl.agent.system import WEIGHTS
from tfdist.rl.learner import shuffled_batches
from tfdist.rl.losses import clipped_surrogate, squared_error
from tfdist.rl.trajectory import Trajectory
from tfdist.training.session import Session
from tfdist.training.system import Report

_MOST_STEPS_PER_CALL = 64
_APPROX_KL = "policy/approx_kl"
_KL_MARGIN = 1.5  # Spinning Up and Stable-Baselines3 stop at this multiple of the target, so their values carry over.


class PPOWorker(ActorCriticWorker[PPOConfig]):
    """Holds its share of the environments, and does an iteration's update or its part of it."""

    def __init__(self, config: PPOConfig, context: WorkerContext, system: ActorCriticSystem[PPOConfig]) -> None:
        super().__init__(config, context, system)
        self.add_envs(math.ceil(config.num_envs / context.count))
        self.sequence_length = length = config.whole_steps
        samples, torso = config.num_envs * config.rollout_steps, self.network.torso
        self._batch_size = min(config.batch_size, samples) // length * length
        # The weights that collected the rollout, for a torso whose old policy has to be computed again.
        self._old = tf.Variable(context.replicas[WEIGHTS].weights) if torso and not torso.is_repeatable else None
        steps = min(_MOST_STEPS_PER_CALL, math.ceil(config.epochs * samples / self._batch_size))
        limit = None if config.target_kl is None else (_APPROX_KL, _KL_MARGIN * config.target_kl)
        learner = self.new_learner(
            example=self.example(length), batch_size=self._batch_size, steps_per_call=steps, limit=limit
        )
        self.learner = context.closing(learner)
        learners = possible_learners(config.learners, self.network)
        if data_parallel.learns_alone(context, learners, self.sharing_pays(context.count)):
            self.learner.warm_up()

    def objective(self, params: Params, batch: Params, effects: SideEffects) -> tuple[tf.Tensor, Params]:
        """Adds the old policy's probabilities to the batch, and measures how far the policy has moved from them."""
        if self._old is not None:
            # Dropout and batch normalisation change the policy in training, but the ratio should measure only the
            # update. So the old weights go through the same minibatch, with the same units dropped.
            old, old_effects = self.context.replicas[WEIGHTS].layout.unpack(self._old.read_value()), SideEffects()
            old_heads = self.network({**params, **old}, batch, self.sequence_length, old_effects).head
            batch, effects.seeds = {**batch, "old_heads": old_heads}, old_effects.seeds
        batch = {**batch, "old_log_probs": self.distribution.log_prob(batch["old_heads"], batch["actions"])}
        batch, new = self.predict(params, batch, effects)
        loss, report = self.system.loss(batch, new)
        log_ratio = new.log_probs - batch["old_log_probs"]
        change, clip_range = tf.exp(log_ratio) - 1, self.system.config.clip_range
        return loss, {
            **report,
            "policy/entropy": tf.reduce_mean(new.entropies),
            _APPROX_KL: tf.reduce_mean(change - log_ratio),
            "policy/clip_fraction": tf.reduce_mean(tf.cast(tf.abs(change) > clip_range, tf.float32)),
        }

    def sharing_pays(self, workers: int) -> bool:
        """Whether that many workers are quicker learning together."""
        return data_parallel.pays(self.network, self._batch_size, workers)

    def iterate(
        self,
        peers: Peers,
        learners: str,
        steps: int,
        steps_before: int,
        learning_rate: float,
        statistics: normalisation.Statistics | None = None,
        scheduled: dict[str, float] | None = None,
    ) -> Any:
        """Collects this worker's share of the rollout, and learns if it is among the `learners`."""
        self.envs.begin_unit(statistics)
        self.follow_schedules(scheduled)
        envs = [self.envs.rows_for(len(share)) for share in np.array_split(range(self.config.num_envs), peers.count)]
        samples, ended = self.collect(envs[peers.rank], steps) if envs[peers.rank] else (self.example(0), [])
        taken = gaps.count(samples)
        old_weights = None if self._old is None else self.context.replicas[WEIGHTS].weights.read_value()
        update = functools.partial(self._update, old_weights, envs, steps, steps_before)
        scalars = {}
        if learners == "all" or peers.count == 1:
            scalars = update(peers, samples, learning_rate)
        elif parts := peers.gather(samples):
            samples = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(samples)}
            scalars = update(Peers(), samples, learning_rate)
        data_parallel.push_once(peers, self.context)
        return {"steps": taken, "episodes": ended, "scalars": scalars, "findings": self.envs.findings()}

    def _update(
        self,
        old_weights: tf.Tensor | None,
        envs: list[int],
        steps: int,
        steps_before: int,
        learners: Peers,
        samples: Arrays,
        learning_rate: float,
    ) -> dict[str, Any]:
        """Runs the epochs, as far as `--target_kl` allows. Returns scalars by tag, mostly of the last minibatch."""
        if self._old is not None:
            self._old.assign(old_weights)
        config, scalars = self.config, {"train/learning_rate": learning_rate}
        measured = {"advantages": samples["advantages"], **moments.measured(samples)}
        rollout = data_parallel.pooled_moments(learners, gaps.real_rows(measured, samples))
        _, mean, variance = rollout["advantages"]
        if rollout["returns"].variance > 0:
            scalars["train/explained_variance"] = 1 - variance / rollout["returns"].variance
        # The moments move first, so that saved weights have been trained with the moments saved beside them.
        self.follow_moments(rollout, steps_before)
        samples = {**samples, "advantages": (samples["advantages"] - float(mean)) / (math.sqrt(variance) + 1e-10)}

        rng = np.random.default_rng([config.seed, steps_before])
        batches = sequence_batches(rng, envs, steps, config.whole_steps, self._batch_size, config.epochs)
        rates = np.full(len(batches), learning_rate)
        return scalars | self.learner.run(samples, batches, rates, learners, [steps * n for n in envs])


class OverlapWorker(PPOWorker, ActorLearnerWorker[Any]):
    """For `--learners=overlap`. The queue has a row for each environment's steps, and a rollout is `num_envs` rows."""

    _earlier_weights: tf.Tensor | None = None

    def message(self, trajectory: Trajectory) -> dict[str, Any]:
        samples, (steps, rows) = self._samples(trajectory), trajectory.valid.shape
        self.refresh_policy()
        if self.config.lstm_size:  # Each environment's steps lie together already.
            return {name: x.reshape(rows, steps, *x.shape[1:]) for name, x in samples.items()}
        return {name: x.reshape(steps, rows, *x.shape[1:]).swapaxes(0, 1) for name, x in samples.items()}

    def delivered_steps(self, trajectory: Trajectory) -> int:
        return trajectory.valid.size

    def new_buffer(self) -> Queue:
        return Queue()

    def backlog(self) -> int:
        return len(self.buffer) * self.config.rollout_steps

    def update(self, updates: int, learning_rate: float) -> dict[str, Any]:
        envs, steps = self.config.num_envs, self.config.rollout_steps
        samples = {name: x.reshape(-1, *x.shape[2:]) for name, x in self.buffer.take(envs).items()}
        weights = self.context.replicas[WEIGHTS].weights.read_value()
        old_weights = weights if self._earlier_weights is None else self._earlier_weights
        self._earlier_weights = weights  # The actors are collecting the next rollout with these.
        return self._update(old_weights, [envs], steps, self.step, Peers(), samples, learning_rate)


class PPOModel(ActorCriticModel):
    """A checkpoint of `tfdist ppo`."""

    system = "ppo"
    config_class = PPOModelConfig


class PPO(ActorCriticSystem[PPOConfig]):
    """Synchronous: every update learns from one rollout of all the environments."""

    name = "ppo"
    config_class = PPOConfig
    worker_class = PPOWorker
    model_class = PPOModel
    summary_secs = 0.0

    def __init__(self, config: PPOConfig) -> None:
        super().__init__(config)
        self._learners: str | None = None
        self._pacer: Pacer | None = None

    @classmethod
    def worker_for(cls, config: PPOConfig) -> type[ActorCriticWorker[Any]]:
        return OverlapWorker if config.learners == "overlap" else cls.worker_class

    @classmethod
    def trained_group(cls, config: PPOConfig, weights: Arrays) -> Group:
        return Group(WEIGHTS, weights, Adam(epsilon=config.adam_epsilon))

    def loss(self, batch: Params, new: Prediction) -> tuple[tf.Tensor, Params]:
        """Beside the other samples, the batch has `old_log_probs`. Its `advantages` are standardised."""
        config = self.config
        surrogates = clipped_surrogate(new.log_probs, batch["old_log_probs"], batch["advantages"], config.clip_range)
        clip, entropy = tf.reduce_mean(surrogates), tf.reduce_mean(new.entropies)
        value = tf.reduce_mean(squared_error(new.values, batch["returns"]))
        report = {"loss/clip": clip, "loss/value": value}
        return clip + config.value_weight * value - config.entropy_weight * entropy, report

    def step(self, session: Session) -> Report:
        config, left = self.config, self.config.total_steps - session.step
        steps = max(min(config.rollout_steps, math.ceil(left / config.num_envs)), config.whole_steps)
        if self._learners is None:
            possible = possible_learners(config.learners, self.network)
            if (config.learners, possible) == ("all", "one"):
                log.info("The torso normalises over its batch, so one worker takes every minibatch whole.")
            self._learners = data_parallel.choose(session, possible)
        if self._learners == "overlap":
            return self._overlapping_step(session)
        units = session.submit_each(
            "iterate",
            trains=self.group_names,
            with_peers=True,
            learners=self._learners,
            steps=steps,
            steps_before=session.step,
            learning_rate=self.scheduled_rate(session.step, session.state),
            statistics=self.statistics,
            scheduled=self.scheduled(session.step),
        )
        results = session.wait(units)
        for result in results:
            self.take_in(session, result["findings"])
        ended = [episode for result in results for episode in result["episodes"]]
        scalars = results[0]["scalars"] | episodes.record(session.state, ended)
        taken = sum(result["steps"] for result in results)
        return Report(taken, taken, scalars, episodes.progress(session.state))

    def _overlapping_step(self, session: Session) -> Report:
        """The actors wait once a whole rollout is ready beside the one that is being learnt from."""
        config, rollout = self.config, self.config.num_envs * self.config.rollout_steps
        if self._pacer is None:
            pace, envs = Pace(rollout, least=1, most=1, slack=2), math.ceil(config.num_envs / (session.workers - 1))
            self._pacer = Pacer(session, pace, self.group_names, envs, config.rollout_steps, learner_acts=False)
        return self._pacer.step(rollout)


def sequence_batches(
    rng: np.random.Generator, envs: Sequence[int], steps: int, length: int, batch_size: int, epochs: int
) -> np.ndarray:
    """`shuffled_batches` of whole sequences, from workers with so many environments of `steps` rows each.

    Where `length` does not divide the steps, an environment's last sequence overlaps the one before it.
    """
    offsets = np.minimum(np.arange(0, steps, length), steps - length)
    firsts = (steps * np.arange(sum(envs))[:, None] + offsets).ravel()
    chosen = shuffled_batches(rng, [len(offsets) * n for n in envs], batch_size // length, epochs)
    return (firsts[chosen][..., None] + np.arange(length)).reshape(len(chosen), -1)


def possible_learners(learners: str, network: ActorCritic) -> str:
    """The flag `--learners`. A torso with batch normalisation has to see each minibatch whole, on one worker."""
    return "one" if learners != "overlap" and network.torso and network.torso.mixes_rows else learners
