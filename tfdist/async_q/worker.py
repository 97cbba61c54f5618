"""A worker of the Q family: it collects a rollout, computes its targets, and updates its copy of the weights."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.async_q import losses
from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.environment import ActorMaker, make_environment
from tfdist.async_q.legacy.console import Reporter, Tally
from tfdist.async_q.network import QNetwork, from_target, make_network
from tfdist.cluster.replica import Replica
from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.envs.wrappers import normalisation
from tfdist.nn.compiler import Compiler
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.torso import SideEffects
from tfdist.rl import background, gaps
from tfdist.rl.collector import Collector
from tfdist.rl.distributions import epsilon_greedy, greedy, sample
from tfdist.rl.environments.choice import make_worker_envs
from tfdist.rl.learner import Learner, shuffled_batches
from tfdist.rl.losses import q_loss
from tfdist.rl.trajectory import Decision, PolicyInput, Trajectory

ONLINE, TARGET, UNTRAINED = "online", "target", "untrained"


def exploration_at(step: int, start: float, floors: np.ndarray, delay: int, duration: int) -> np.ndarray:
    """Each environment's probability of a random action at a global step.

    It stays at `start` for `delay` steps, and then falls linearly to the environment's floor in `duration` steps.
    """
    remaining = max(0.0, 1 - max(0, step - delay) / duration)
    return floors + np.maximum(0, start - floors) * remaining


def learning_rate_at(step: int, start: float, last_step: int) -> float:
    """The learning rate falls linearly from `start`, and reaches 0 just after `last_step`."""
    return start * max(0, last_step - step + 1) / max(1, last_step)


def measure_background(config: AsyncQConfig) -> np.ndarray:
    """The median state under random play."""
    rng, actions = np.random.default_rng(config.seed), config.num_actions or 1

    def at_random(seen: PolicyInput) -> Decision:
        rows = len(seen.rows)
        return Decision(
            rng.integers(actions, size=rows) if seen.masks is None else sample(seen.masks, rng.random(rows))
        )

    make = functools.partial(make_environment, config, training=False)
    return background.median(background.glimpses(config, make, at_random, config.seed))


class QLearner:
    """A worker's online and target networks, and the `Learner` that moves the online Q values towards targets.

    Attributes:
        acting_q: From a batch of states to the online network's Q values, for choosing a rollout's actions.
        online_q: The same, for any other states.
        target_q: The target network's Q values. Without a target network, it is `online_q`.
    """

    def __init__(
        self, network: QNetwork, compiler: Compiler, replicas: Mapping[str, Replica], clip_norm: float, reuse: bool
    ) -> None:
        """With `reuse`, each update is on the states that `acting_q` has been given since the last one.

        The weights have not changed in between, so the gradient can use the forward pass that chose the actions.
        """
        online, target, untrained = replicas[ONLINE], replicas.get(TARGET), replicas.get(UNTRAINED)

        def weights() -> Arrays:
            return online.snapshot() | (untrained.snapshot() if untrained else {})

        def loss(params: Params, batch: Params, effects: SideEffects) -> tuple[tf.Tensor, Params]:
            batch, q_tm1 = gaps.closed(batch, network(params, batch["observations"], effects))
            error = tf.reduce_mean(q_loss(q_tm1, batch["actions"], batch["targets"]))
            return error, {"loss": error + effects.penalty, "q": tf.reduce_mean(q_tm1)}

        self.acting_q = compiler.predictor(network, weights, keep=reuse)
        self.online_q = compiler.predictor(network, weights)
        self.target_q = compiler.predictor(network, lambda: from_target(target.snapshot())) if target else self.online_q
        self._acted = self.acting_q if reuse else None
        self._learner = Learner(loss, compiler, online, untrained, max_norm=clip_norm, clip_each=True)

    def refresh(self) -> None:
        """Makes all three functions use the weights that the replicas now have."""
        for predictor in (self.acting_q, self.online_q, self.target_q):
            predictor.refresh()

    def update(self, batch: Arrays, learning_rate: float) -> tuple[float, float]:
        """Takes one step of the optimiser, and returns the loss and the mean Q value.

        The batch has `actions` and `targets`. It has `observations` too, unless those of acting are reused.
        """
        self.online_q.refresh()
        if not self._acted:  # Otherwise the learner refreshes it, once it has taken the activations.
            self.acting_q.refresh()
        report = self._learner.update(batch, learning_rate, self._acted)
        return float(report["loss"]), float(report["q"])


class AsyncQWorker(Worker[AsyncQConfig]):
    """Steps several environments together, so that one forward pass serves them all."""

    def __init__(self, config: AsyncQConfig, context: WorkerContext) -> None:
        config = config.shared_among(context.count)
        super().__init__(config, context)
        network, reuse = make_network(config), config.reuses_acting
        compiler = Compiler(network, config.kernels, context.rng)
        self._learner = QLearner(network, compiler, context.replicas, config.clip_norm, reuse)
        floors = config.ep_end_choices if config.ep_end is None else [config.ep_end]
        self._floors = self._exploration = context.rng.choice(floors, config.actors)
        envs = make_worker_envs(config, ActorMaker(config), config.actors, lambda _: int(context.rng.integers(2**31)))
        self._envs = context.closing(envs)
        if len(envs) != config.actors:  # The simulator fixes its rows. Each of them takes the steps of one actor.
            self._floors = self._exploration = context.rng.choice(floors, len(envs))
            steps = config.rollout_size // config.actors
            size = config.minibatch_size if config.updates_per_rollout > 1 else None
            self.config = config = config.replace(num_actors=len(envs), rollout_steps=steps, minibatch_size=size)
        self._collector = Collector(self._envs, self._policy)
        self._sarsa_actions: np.ndarray | None = None  # Sarsa's targets choose the next rollout's first actions.
        self._reporter = Reporter(config.actors, config.corrected)
        self._warm_up()

    def learn(
        self,
        step: int,
        steps: int,
        statistics: normalisation.Statistics | None = None,
        scheduled: dict[str, float] | None = None,
    ) -> dict[str, Any]:
        """Learns from rollouts that hold `steps` steps in all, with the schedules starting at the global `step`."""
        self._learner.refresh()
        self._envs.begin_unit(statistics)
        config, tally, episodes = self.config, Tally(), []
        for _ in range(math.ceil(steps / config.rollout_size)):
            now = step + tally.steps
            exploration = exploration_at(now, config.ep_start, self._floors, config.learn_start, config.ep_end_t)
            learning_rate = learning_rate_at(now, config.learning_rate, config.max_step)
            learning_rate = (scheduled or {}).get("learning_rate", learning_rate)
            rollout = self._collect(exploration)
            batches = self._batches(rollout, self._targets(rollout))
            loss, mean_q = np.mean([self._learner.update(batch, learning_rate) for batch in batches], axis=0).tolist()
            tally.add(self._reporter.count(rollout, loss, mean_q))
            episodes += rollout.episodes
        return {"counts": vars(tally), "episodes": np.array(episodes), "findings": self._envs.findings()}

    def _collect(self, exploration: np.ndarray) -> Trajectory:
        self._exploration = exploration
        return self._collector.collect(self.config.rollout_size // self.config.actors)

    def _policy(self, seen: PolicyInput) -> Decision:
        q = self._learner.acting_q(seen.observations)
        actions, self._sarsa_actions = self._sarsa_actions, None
        return Decision(self._explore(q, seen) if actions is None else actions, {"q": q})

    def _explore(self, q: np.ndarray, seen: PolicyInput) -> np.ndarray:
        return epsilon_greedy(q, self._exploration[seen.rows], self.context.rng, seen.masks)

    def _targets(self, rollout: Trajectory) -> np.ndarray:
        config, learner = self.config, self._learner
        q_lambda = {"n_step_q": 1.0, "pqn": config.q_lambda}.get(config.algorithm, 0.0)
        next_q = _q_at_cuts if config.algorithm in ("n_step_q", "pqn") else _q_at_every_step
        q_t = next_q(rollout, learner.target_q)
        if config.algorithm == "sarsa":
            a_t = self._next_actions(rollout)
        else:
            selector_t = next_q(rollout, learner.online_q) if config.double_q else q_t
            a_t = greedy(selector_t, rollout.next_masks())
        r_t = rollout.rewards.clip(*config.reward_bounds)
        discount_t = np.where(rollout.terminated, 0, config.discount)
        return losses.lambda_targets(r_t, discount_t, q_t, a_t, rollout.ends, q_lambda)

    def _next_actions(self, rollout: Trajectory) -> np.ndarray:
        """The action after each step. At a time limit, it is the one that the policy would have taken."""
        q, seen = self._learner.online_q, self._collector.observe()
        self._sarsa_actions = self._explore(q(seen.observations), seen)
        actions = np.concatenate([rollout.actions[1:], self._sarsa_actions[None]])
        if finals := rollout.finals:
            actions[rollout.truncated] = self._explore(q(finals.observations), finals)
        return actions

    def _batches(self, rollout: Trajectory, targets: np.ndarray) -> Iterator[Arrays]:
        samples = {"actions": rollout.actions.astype(np.int32).ravel(), "targets": targets.astype(np.float32).ravel()}
        if self._envs.has_gaps:
            samples[gaps.VALID] = rollout.valid.ravel()
        if self.config.reuses_acting:  # The learner has the observations, from acting.
            yield samples
            return
        samples["observations"] = rollout.observations[:-1].reshape(-1, *rollout.observations.shape[2:])
        for rows in shuffled_batches(self.context.rng, [targets.size], self.config.update_size, self.config.epochs):
            yield {name: array[rows] for name, array in samples.items()}

    def _warm_up(self) -> None:
        """Compiles the update at start-up. That changes the replica, but every unit begins by overwriting it."""
        config, learner = self.config, self._learner
        states = self._collector.observe().observations
        for _ in range(config.rollout_size // config.actors):
            learner.acting_q(states)
        states, zeros = np.resize(states, (config.update_size, *states.shape[1:])), np.zeros(config.update_size)
        learner.target_q(states)
        batch = {"actions": zeros.astype(np.int32), "targets": zeros.astype(np.float32)}
        if self._envs.has_gaps:
            batch[gaps.VALID] = zeros == 0
        learner.update(batch if config.reuses_acting else batch | {"observations": states}, learning_rate=0)


def _q_at_every_step(rollout: Trajectory, q_values: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The Q values of the state that each step led to, [T, N, actions]."""
    states = rollout.next_observations()
    return q_values(states.reshape(-1, *states.shape[2:])).reshape(*states.shape[:2], -1)


def _q_at_cuts(rollout: Trajectory, q_values: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The same, but `q_values` is only asked after the last step and at time limits. The rest are those of acting."""
    q_t = np.concatenate([rollout.outputs["q"][1:], q_values(rollout.observations[-1])[None]])
    if rollout.finals:
        q_t[rollout.truncated] = q_values(rollout.finals.observations)
    return q_t
