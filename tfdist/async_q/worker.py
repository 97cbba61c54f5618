"""A worker's loop: its actors make a rollout, and the rollout updates its copy of the weights."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfdist.async_q import losses, schedules
from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.environment import make_environment
from tfdist.async_q.learner import Batch, Learner
from tfdist.async_q.legacy.console import Reporter, Tally
from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.envs.wrappers import normalisation
from tfdist.rl.distributions import epsilon_greedy, greedy
from tfdist.rl.findings import Actors
from tfdist.rl.learner import shuffled_batches
from tfdist.rl.rollouts import Decision, Rollout, allowed_for, collect, stack_masks

ONLINE, TARGET, UNTRAINED = "online", "target", "untrained"


class AsyncQWorker(Worker[AsyncQConfig]):
    """Steps several actors together, so that one forward pass serves them all."""

    def __init__(self, config: AsyncQConfig, context: WorkerContext) -> None:
        config = config.shared_among(context.count)
        super().__init__(config, context)
        replicas = context.replicas
        self._learner = Learner(config, replicas[ONLINE], replicas.get(TARGET), replicas.get(UNTRAINED), context.rng)
        floors = config.ep_end_choices if config.ep_end is None else [config.ep_end]
        self._floors = context.rng.choice(floors, config.actors)
        self._actors = Actors()
        for index, seed in enumerate(context.rng.integers(2**31, size=config.actors).tolist()):
            shown = config.display and index == 0
            env = make_environment(config, training=True, render_mode="human" if shown else None)
            self._actors.add(context.closing(env), seed)
        self._promised: np.ndarray | None = None  # The next actions, once Sarsa's targets have counted on them.
        self._reporter = Reporter(config.actors, config.corrected)
        self._warm_up()

    def learn(self, step: int, steps: int, statistics: normalisation.Statistics | None = None) -> dict[str, Any]:
        """Learns from rollouts until it has taken `steps`, with the schedules starting at the global `step`."""
        self._learner.synchronise()
        self._actors.begin_unit(statistics)
        config, counts, episodes = self.config, Tally(), []
        while counts.steps < steps:
            now = step + counts.steps
            exploration = schedules.exploration(now, config.ep_start, self._floors, config.learn_start, config.ep_end_t)
            learning_rate = schedules.learning_rate(now, config.learning_rate, config.max_step)
            rollout = self._collect(exploration)
            batches = self._batches(rollout, self._targets(rollout, exploration))
            loss, mean_q = np.mean([self._learner.update(batch, learning_rate) for batch in batches], axis=0).tolist()
            counts.add(self._reporter.count(rollout, loss, mean_q))
            episodes += rollout.episodes
        return {"counts": vars(counts), "episodes": np.array(episodes), "findings": self._actors.findings()}

    def _collect(self, exploration: np.ndarray) -> Rollout:
        def policy(states: np.ndarray, allowed: np.ndarray | None = None) -> Decision:
            q = self._learner.acting_q(states)
            promised, self._promised = self._promised, None
            actions = epsilon_greedy(q, exploration, self.context.rng, allowed) if promised is None else promised
            return actions, {"q": q}

        return collect(self._actors, policy, self.config.rollout_size // self.config.actors)

    def _targets(self, rollout: Rollout, exploration: np.ndarray) -> np.ndarray:
        config, learner = self.config, self._learner
        q_lambda = {"n_step_q": 1.0, "pqn": config.q_lambda}.get(config.algorithm, 0.0)
        next_q = _at_cuts if config.algorithm in ("n_step_q", "pqn") else _at_every_step
        q_t = next_q(rollout, learner.target_q)
        if config.algorithm == "sarsa":
            a_t = self._next_actions(rollout, exploration)
        else:
            selector_t = next_q(rollout, learner.online_q) if config.double_q else q_t
            a_t = greedy(selector_t, rollout.next_allowed(q_t.shape[2]))
        r_t = rollout.rewards.clip(*config.reward_bounds)
        discount_t = np.where(rollout.terminated, 0, config.discount)
        return losses.lambda_targets(r_t, discount_t, q_t, a_t, rollout.terminated | rollout.truncated, q_lambda)

    def _next_actions(self, rollout: Rollout, exploration: np.ndarray) -> np.ndarray:
        """The action after each step. At a time limit, it is the one that the actor would have taken."""
        q, rng = self._learner.online_q, self.context.rng
        self._promised = epsilon_greedy(q(rollout.observations[-1]), exploration, rng, allowed_for(self._actors))
        actions = np.concatenate([rollout.actions[1:], self._promised[None]])
        for (t, n), observation in rollout.final_observations.items():
            allowed = stack_masks([rollout.final_allowed[t, n]])
            (actions[t, n],) = epsilon_greedy(q(observation[None]), exploration[n], rng, allowed)
        return actions

    def _batches(self, rollout: Rollout, targets: np.ndarray) -> Iterator[Batch]:
        parts = (rollout.observations[:-1], rollout.actions.astype(np.int32), targets.astype(np.float32))
        whole = Batch(*(part.reshape(-1, *part.shape[2:]) for part in parts))
        if self.config.updates_per_rollout == 1:
            yield whole
            return
        for rows in shuffled_batches(self.context.rng, [targets.size], self.config.update_size, self.config.epochs):
            yield Batch(*(part[rows] for part in whole))

    def _warm_up(self) -> None:
        """Makes compiling count as start-up. It changes the replica, which every unit overwrites before it starts."""
        config, learner = self.config, self._learner
        states = np.stack([actor.observation for actor in self._actors])
        for _ in range(config.rollout_size // config.actors):
            learner.acting_q(states)
        states, zeros = np.resize(states, (config.update_size, *states.shape[1:])), np.zeros(config.update_size)
        learner.target_q(states)
        learner.update(Batch(states, zeros.astype(np.int32), zeros.astype(np.float32)), learning_rate=0.0)


def _at_every_step(rollout: Rollout, q_values: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The Q values of the state that each step led to, [T, N, actions]."""
    states = rollout.next_observations()
    return q_values(states.reshape(-1, *states.shape[2:])).reshape(*states.shape[:2], -1)


def _at_cuts(rollout: Rollout, q_values: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The same after the last step and at time limits. In between are the values on which the actors acted."""
    q_t = np.concatenate([rollout.extras["q"][1:], q_values(rollout.observations[-1])[None]])
    if finals := rollout.final_observations:
        q_t[rollout.truncated] = q_values(np.stack(list(finals.values())))
    return q_t
