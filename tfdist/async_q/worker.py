"""A worker's loop: its actors fill a batch, and the batch updates its copy of the weights."""

from typing import Any

import numpy as np

from tfdist.async_q import schedules
from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.environment import make_environment
from tfdist.async_q.learner import Batch, Learner
from tfdist.async_q.legacy.report import Reporter, Statistics
from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.rl.distributions import epsilon_greedy
from tfdist.rl.rollouts import Actor, Rollout, collect

ONLINE, TARGET = "online", "target"


class AsyncQWorker(Worker[AsyncQConfig]):
    """Steps several actors together, so that one forward pass serves them all."""

    def __init__(self, config: AsyncQConfig, context: WorkerContext) -> None:
        super().__init__(config, context)
        self._learner = Learner(config, context.replicas[ONLINE], context.replicas[TARGET])
        self._floors = schedules.draw_floors(config, context.rng)
        self._actors = []
        for index, seed in enumerate(context.rng.integers(2**31, size=config.actors).tolist()):
            shown = config.display and index == 0
            env = make_environment(config, training=True, render_mode="human" if shown else None)
            self._actors.append(Actor(context.closing(env), seed))
        self._reporter = Reporter(config.actors, config.corrected)
        self._warm_up()

    def learn(self, step: int, updates: int) -> dict[str, Any]:
        """Collects and learns from `updates` batches, with the schedules starting at the global `step`."""
        self._learner.q_values.refresh()
        statistics, episodes = Statistics(), []
        for _ in range(updates):
            now = step + statistics.steps
            rollout = self._collect(schedules.exploration(self.config, self._floors, now))
            loss, mean_q = self._learner.update(self._batch(rollout), schedules.learning_rate(self.config, now))
            statistics.add(self._reporter.count(rollout, loss, mean_q))
            episodes += rollout.episodes
        return {"statistics": vars(statistics), "episodes": np.array(episodes)}

    def _collect(self, exploration: np.ndarray) -> Rollout:
        def policy(states: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
            return epsilon_greedy(self._learner.q_values(states), exploration, self.context.rng), {}

        return collect(self._actors, policy, self.config.train_frequency // self.config.actors)

    def _batch(self, rollout: Rollout) -> Batch:
        parts = (
            rollout.observations[:-1],
            rollout.actions.astype(np.int32),
            rollout.rewards.clip(self.config.min_reward, self.config.max_reward).astype(np.float32),
            np.where(rollout.terminated, 0, self.config.discount).astype(np.float32),
            rollout.next_observations(),
        )
        return Batch(*(part.reshape(-1, *part.shape[2:]) for part in parts))

    def _warm_up(self) -> None:
        """Makes compiling count as start-up. It changes the replica, which every unit overwrites before it starts."""
        size = self.config.train_frequency
        states = np.stack([self._actors[0].observation] * size)
        for part in np.split(states, size // self.config.actors):
            self._learner.q_values(part)
        zeros = np.zeros(size, np.float32)
        self._learner.update(Batch(states, zeros.astype(np.int32), zeros, zeros, states), learning_rate=0.0)
