"""A worker: one agent, and the compiled update that learns from its minibatches."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.dl2.agents import Bidder, DL2Agent, Explorer, Imitator, OutOfTracesError
from tfdist.dl2.config import POLICY, VALUE, DL2Config
from tfdist.dl2.decisions.folded_policy import fold
from tfdist.dl2.legacy import describe_episode
from tfdist.dl2.losses import BidQLearning, actor_critic_objective, imitation_objective
from tfdist.dl2.network import network_of
from tfdist.dl2.simulator.traces import generate_traces
from tfdist.dl2.validation import validate_trace
from tfdist.errors import UserError
from tfdist.nn.compiler import Compiler
from tfdist.process import stopwatch
from tfdist.rl.learner import Learner


class DL2Worker(Worker[DL2Config]):
    """Plays slots and takes steps on its copy of the weights."""

    def __init__(self, config: DL2Config, context: WorkerContext) -> None:
        super().__init__(config, context)
        if config.general_cluster:  # The chief has learnt that from the run's folder, which this task cannot see.
            raise UserError("this run is on the general cluster. Give every task --preset=workload.")
        self._phases = {mode: _Phase(config.phase(mode), mode, context) for mode in config.training_mode.split("+")}

    def learn(self, step: int, steps: int, share: float, episodes: int, wants_gradients: bool) -> dict[str, Any]:
        """Takes steps, and says what happened.

        Args:
            step: The global step before the first of them.
            steps: How many. They all belong to one phase.
            share: What to multiply the learning rates by.
            episodes: Where in its traces an agent begins that has not played yet.
            wants_gradients: Whether to return the last step's.
        """
        mode = self.config.mode_after(step)
        if mode == "RL" and "SL" in self._phases:
            self._phases["SL"].agent = None  # Imitation is over, and this frees its samples.
        first = step - self.config.phase_start(mode)
        return self._phases[mode].learn(range(first, first + steps), share, episodes, wants_gradients)

    @stopwatch.phase(stopwatch.EVALUATING)
    def validate(self, mode: str, number: int) -> dict[str, Any]:
        """Plays one validation trace."""
        weights = self.context.replicas[POLICY].arrays()
        traces = generate_traces(self.config, self.config.validation_seed, number + 1)
        return validate_trace(self.config.phase(mode), weights, traces[number], number)


class _Phase:
    """SL or RL on one worker."""

    def __init__(self, config: DL2Config, mode: str, context: WorkerContext) -> None:
        self._config, self._mode, self._context = config, mode, context
        self._network = network_of(config)
        self._agent_class = Imitator if mode == "SL" else Bidder if config.bidding else Explorer
        self._q_learning = BidQLearning(config, self._network) if self._agent_class is Bidder else None
        self._policy = context.replicas[POLICY]
        self._replicas = [context.replicas[scope] for scope in config.trained_scopes(mode)]
        self.agent: DL2Agent | None = None

        objective = imitation_objective if mode == "SL" else actor_critic_objective
        loss = self._q_learning.loss if self._q_learning else functools.partial(objective, config, self._network)
        compiler = Compiler(self._network, config.kernels)
        policy, critic = self._policy, context.replicas[VALUE] if len(self._replicas) > 1 else None
        self._learners = [Learner(loss, compiler, trained=policy, untrained=critic)]
        if critic:
            self._learners.append(Learner(loss, compiler, trained=critic, untrained=policy))

        # One update with a throwaway agent compiles everything before the clock starts.
        warm_up = self._new_agent(config.replace(replay_memory_size=config.batch_size), episodes=0)
        self._update = compiler.on_arrays(self._step)
        self._update(warm_up.next_batch(0), np.zeros(3, np.float32))

    def learn(self, steps: range, share: float, episodes: int, wants_gradients: bool) -> dict[str, Any]:
        config = self._config
        agent = self.agent = self.agent or self._new_agent(config, episodes)
        decisions_before, episodes_before = agent.decisions, agent.episodes
        sums: dict[str, float] = collections.defaultdict(float)
        gradients: tuple[np.ndarray, ...] = ()
        taken = 0
        for step in steps:
            try:
                with stopwatch.phase(stopwatch.PLAYING):
                    batch = agent.next_batch(step)
            except OutOfTracesError:
                break
            if self._q_learning:
                self._q_learning.before_step(self._policy, 1 if config.synchronous else self._context.count)
            rates = np.multiply(config.learning_rates(self._mode, step), share)
            coefficients = np.array([*rates, config.entropy_weight_at(step)], np.float32)
            weights, gradients, figures = self._update(batch, coefficients)
            if self._mode == "RL":
                # As in the original, the agent acts with the weights that its latest gradient came from.
                agent.policy = fold(self._network, self._policy.layout.unpack_arrays(weights))
                agent.memory.reprioritise(agent.rows, figures["errors"])
                figures["rewards"] = batch["rewards"]
            for name, values in figures.items():
                sums[name] += float(values.mean())
            taken += 1
        finished, agent.finished = agent.finished, []
        return {
            "agent": agent.number,
            "steps": taken,
            "decisions": agent.decisions - decisions_before,
            "played": agent.episodes - episodes_before,
            "means": {name: total / taken for name, total in sums.items()},
            "episodes": [describe_episode(config, *episode) for episode in finished],
            "output": agent.output,
            "gradients": [
                replica.layout.unpack_arrays(gradient)
                for replica, gradient in zip(self._replicas, gradients if wants_gradients else [], strict=False)
            ],
        }

    def _new_agent(self, config: DL2Config, episodes: int) -> DL2Agent:
        context = self._context
        agent = self._agent_class(config, context.index, config.seed, context.rng, episodes)
        agent.policy = fold(self._network, self._policy.arrays())
        return agent

    def _step(
        self, batch: Mapping[str, tf.Tensor], coefficients: tf.Tensor
    ) -> tuple[tf.Tensor, tuple[tf.Tensor, ...], Mapping]:
        """Returns the policy's weights before the step, each network's gradient, and the figures.

        Both networks step in this one compiled call, in which XLA computes what their learners share only once.
        """
        *rates, entropy_weight = tf.unstack(coefficients)
        weights = self._policy.weights.read_value()
        results = [learner.differentiate({**batch, "entropy_weight": entropy_weight}) for learner in self._learners]
        gradients = tuple(
            replica.layout.pack(result.gradients) for replica, result in zip(self._replicas, results, strict=True)
        )
        for replica, gradient, rate in zip(self._replicas, gradients, rates, strict=False):
            replica.apply(gradient, rate)
        return weights, gradients, results[0].report
