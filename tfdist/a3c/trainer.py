"""A3C. Each worker collects short rollouts and takes a step on each, and whichever is done first is given more."""

import math
from concurrent.futures import Future
from typing import Any

import tensorflow as tf

from tfdist.a3c.config import A3CConfig, A3CModelConfig
from tfdist.cluster.groups import Group
from tfdist.cluster.worker import WorkerContext
from tfdist.envs.wrappers import normalisation
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.optimizers import RMSProp
from tfdist.rl import episodes, gaps, losses
from tfdist.rl.actor_critic.trainer import ActorCriticModel, ActorCriticSystem, ActorCriticWorker, Prediction
from tfdist.rl.agent import moments
from tfdist.rl.agent.system import WEIGHTS
from tfdist.rl.data_parallel import SampleMoments
from tfdist.training.budget import StepBudget
from tfdist.training.session import Report, Session


class A3CWorker(ActorCriticWorker[A3CConfig]):
    """Holds environments of its own, and waits for no other worker."""

    def __init__(self, config: A3CConfig, context: WorkerContext, system: ActorCriticSystem[A3CConfig]) -> None:
        super().__init__(config, context, system)
        self.add_envs(config.envs_per_worker)
        self.sequence_length = config.rollout_steps
        self.learner = self.new_learner()
        self.learner.update(self.example(len(self.envs) * config.rollout_steps), rate=0.0)  # This compiles it.

    def learn(
        self,
        step: int,
        updates: int,
        learning_rate: float,
        statistics: normalisation.Statistics | None = None,
        scheduled: dict[str, float] | None = None,
    ) -> dict[str, Any]:
        """Takes that many updates, from the global `step` on. Returns the ended episodes and the last scalars."""
        config, ended, steps = self.config, [], 0
        self.envs.begin_unit(statistics)
        self.follow_schedules(scheduled)
        for _ in range(updates):
            samples, games = self.collect(len(self.envs), config.rollout_steps)
            ended += games
            measured = gaps.real_rows(moments.measured(samples), samples)
            rollout = {name: SampleMoments.of(array) for name, array in measured.items()}
            # The last push of the moments replaces the others, so they have seen one worker's share of the steps.
            self.follow_moments(rollout, seen=step // self.context.count + steps)
            scalars = self.learner.update(samples, learning_rate)
            steps += gaps.count(samples)
        return {"steps": steps, "episodes": ended, "scalars": scalars, "findings": self.envs.findings()}


class A3CModel(ActorCriticModel):
    """A checkpoint of `tfdist a3c`."""

    system = "a3c"
    config_class = A3CModelConfig


class A3C(ActorCriticSystem[A3CConfig]):
    """Asynchronous: all workers share RMSProp's mean squares, which live on the ps."""

    name = "a3c"
    config_class = A3CConfig
    worker_class = A3CWorker
    model_class = A3CModel

    def __init__(self, config: A3CConfig) -> None:
        super().__init__(config)
        self._budget = StepBudget()

    @classmethod
    def trained_group(cls, config: A3CConfig, weights: Arrays) -> Group:
        optimizer = RMSProp(config.rmsprop_decay, epsilon=config.rmsprop_epsilon)
        return Group(WEIGHTS, weights, optimizer, apply_on_ps=config.exchange_period == 1, asynchronous=True)

    def loss(self, batch: Params, new: Prediction) -> tuple[tf.Tensor, Params]:
        config = self.config
        terms = losses.actor_critic(new.log_probs, new.entropies, new.values, batch["returns"], config.entropy_weight)
        policy, value = map(tf.reduce_mean, terms)
        report = {"loss/policy": policy, "loss/value": value, "policy/entropy": tf.reduce_mean(new.entropies)}
        return policy + config.value_weight * value, report

    def step(self, session: Session) -> Report:
        config = self.config

        def submit(first: int, steps: int) -> Future[Any]:
            updates, rate = math.ceil(steps / config.rollout_size), self.scheduled_rate(first, session.state)
            return session.submit(
                "learn",
                trains=self.group_names,
                step=first,
                updates=updates,
                learning_rate=rate,
                statistics=self.statistics,
                scheduled=self.scheduled(first),
            )

        result = self._budget.stream(session, submit, config.exchange_period * config.rollout_size, config.total_steps)
        self.take_in(session, result["findings"])
        scalars = result["scalars"] | episodes.record(session.state, result["episodes"])
        scalars["train/learning_rate"] = self.scheduled_rate(session.step, session.state)
        return Report(result["steps"], result["steps"], scalars, episodes.progress(session.state))
