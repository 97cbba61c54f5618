"""A3C's unit of work: collect a short rollout and take one step on it, once or a few times over."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.a3c.config import A3CConfig
from tfdist.cluster.worker import WorkerContext
from tfdist.envs import normalising
from tfdist.nn.layout import Params
from tfdist.rl import losses
from tfdist.rl.actor_critic import moments
from tfdist.rl.actor_critic.worker import ActorCriticWorker
from tfdist.rl.data_parallel import Statistics
from tfdist.rl.rollouts import Episode


class A3CWorker(ActorCriticWorker[A3CConfig]):
    """Holds environments of its own, and waits for no other worker."""

    def __init__(self, config: A3CConfig, context: WorkerContext) -> None:
        super().__init__(config, context, envs=config.envs_per_worker)
        self._update = self.compiler.on_arrays(self._step)
        self._inputs = list(self.example(0))
        self._update(self.example(config.rollout_size), np.float32(0))  # Compiles it.

    def loss(self, batch: Params, head: tf.Tensor, values: tf.Tensor, std: Any) -> tuple[tf.Tensor, Params]:
        config = self.config
        log_probs, entropies = self.distribution.log_prob(head, batch["actions"]), self.distribution.entropy(head)
        terms = losses.actor_critic(log_probs, entropies, values / std, batch["returns"] / std, config.entropy_weight)
        policy, value = map(tf.reduce_mean, terms)
        report = {"loss/policy": policy, "loss/value": value, "policy/entropy": tf.reduce_mean(entropies)}
        return policy + config.value_weight * value, report

    def learn(
        self, step: int, updates: int, learning_rate: float, statistics: normalising.Statistics | None = None
    ) -> dict[str, Any]:
        """Takes that many updates, from the global `step` on. Gives the ended episodes and the last one's scalars."""
        config = self.config
        self.actors.begin_unit(statistics)
        episodes: list[Episode] = []
        for update in range(updates):
            samples, ended = self.collect(config.envs_per_worker, config.rollout_steps)
            episodes += ended
            self.predictor.refresh()
            rollout = {name: Statistics.of(array) for name, array in moments.measured(samples).items()}
            # The last push of the moments replaces the others, so they have seen one worker's share of the steps.
            self.follow_moments(rollout, seen=step // self.context.count + update * config.rollout_size)
            scalars = self._update({name: samples[name] for name in self._inputs}, np.float32(learning_rate))
        steps = updates * config.rollout_size
        return {"steps": steps, "episodes": episodes, "scalars": scalars, "findings": self.actors.findings()}

    def _step(self, batch: Params, rate: tf.Tensor) -> Params:
        return self.apply(self.differentiate(batch, self.config.rollout_steps), rate, self.config.max_grad_norm)
