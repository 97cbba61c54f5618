"""What an actor-critic's worker does whatever its loss: collect samples, and take a gradient on some of them."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.nn.compiling import Compiler
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.optimizers import clip_by_norm
from tfdist.nn.torso import SideEffects
from tfdist.rl.actor_critic import environment, moments
from tfdist.rl.actor_critic.config import ActorCriticConfig
from tfdist.rl.actor_critic.environment import MASKS
from tfdist.rl.actor_critic.network import STATES, ActorCritic
from tfdist.rl.data_parallel import Statistics
from tfdist.rl.findings import Actors
from tfdist.rl.policies import restrict
from tfdist.rl.returns import generalised_advantages
from tfdist.rl.rollouts import Decision, Episode, collect

C = TypeVar("C", bound=ActorCriticConfig)

# The groups: what gradients train, and the rest, which is the running moments and a torso's own state.
WEIGHTS, MOMENTS = "weights", "moments"


class Step(NamedTuple):
    """What a batch asks for. Each tensor is a mean over its rows, so those of a batch's parts can be averaged."""

    gradients: Params
    updates: Params
    report: Params


class ActorCriticWorker(Worker[C], abc.ABC):
    """A subclass gives the loss, and the units of work.

    Samples are arrays by name, with a row for each step: the network's inputs, `old_heads`, `actions`, `advantages` and
    `returns`, and for discrete actions `masks`. With an LSTM, each environment's steps lie together and in order.

    Attributes:
        predictor: The network for acting. Its `refresh` lets go of the weights, which an update then changes in place.
        actors: A unit of work begins by giving them the run's statistics, and returns their findings.
    """

    def __init__(self, config: C, context: WorkerContext, envs: int) -> None:
        """Builds that many environments now. `collect` builds more if it needs them."""
        super().__init__(config, context)
        self.network = ActorCritic(config)
        self.distribution = self.network.distribution
        self.compiler = Compiler(self.network, config.kernels, context.rng)
        self.predictor = self.compiler.predictor(self.network.step, lambda: moments.for_acting(self._arrays()))
        self._policy = self.compiler.predictor(self.network.policy_step, self._arrays)
        self.actors = Actors()
        self._states = np.zeros((0, 2 * config.lstm_size), np.float32)
        self._reserve(envs)

    @abc.abstractmethod
    def loss(self, batch: Params, head: tf.Tensor, values: tf.Tensor, std: Any) -> tuple[tf.Tensor, Params]:
        """The mean loss, and scalars to report. `std` is the unit in which the values and returns are to be learnt."""

    def example(self, rows: int) -> dict[str, np.ndarray]:
        """Samples that are all 0, for compiling."""
        types = {
            **self.network.inputs,
            "old_heads": np.dtype((np.float32, (self.distribution.width,))),
            "actions": np.dtype((self.distribution.dtype, (len(self.config.action_bounds),))),
            **dict.fromkeys(("advantages", "returns"), np.dtype(np.float32)),
        }
        if self.config.discrete:
            types[MASKS] = np.dtype((bool, (self.distribution.width,)))
        return {name: np.zeros(rows, dtype) for name, dtype in types.items()}

    def collect(self, envs: int, steps: int) -> tuple[dict[str, np.ndarray], list[Episode]]:
        """Steps that many of this worker's environments with the current weights. Gives samples and ended episodes."""
        config = self.config
        self.predictor.refresh()
        self._policy.refresh()
        self._reserve(envs)
        states = [self._states[:envs].copy()]  # Before each step, and after the last.

        def policy(observations: np.ndarray, allowed: np.ndarray | None = None) -> Decision:
            if self.network.has_towers:  # The values can wait for one call on the whole rollout.
                extras = {"old_heads": self._policy(*environment.as_inputs(observations, config).values())}
            else:
                heads, values, *following = self._predict(observations, states[-1])
                extras = {"old_heads": heads, "values": values}
                states.extend(following)
            extras["old_heads"] = restrict(extras["old_heads"], allowed)
            extras["actions"] = self.distribution.choose(extras["old_heads"], self.context.rng)
            return self.distribution.for_env(extras["actions"]), extras

        rollout = collect(self.actors[:envs], policy, steps)
        self._policy.refresh()
        self._states[:envs] = states[-1]
        if (values := rollout.extras.get("values")) is None:
            seen = rollout.observations[:-1]
            values = self._predict(seen.reshape(-1, *seen.shape[2:]), None)[1].reshape(steps, envs)

        # After a real ending nothing follows. After a time limit the task would have gone on from its last observation.
        ends = rollout.terminated | rollout.truncated
        next_values = np.where(ends, 0, [*values[1:], self._predict(rollout.observations[-1], states[-1])[1]])
        if finals := rollout.final_observations:
            their_states = np.array(states[1:])[rollout.truncated] if config.lstm_size else None
            next_values[rollout.truncated] = self._predict(np.stack(list(finals.values())), their_states)[1]
        advantages = generalised_advantages(rollout.rewards, values, next_values, config.gamma, config.gae_lambda, ends)
        samples = {
            **environment.as_inputs(rollout.observations[:-1], config),
            "old_heads": rollout.extras["old_heads"],
            "actions": rollout.extras["actions"],
            "advantages": advantages.astype(np.float32),
            "returns": (advantages + values).astype(np.float32),
        }
        if config.discrete:  # An environment may give its first mask at any time, and the update is compiled once.
            everything = np.ones(samples["old_heads"].shape, bool)
            samples[MASKS] = everything if rollout.allowed is None else rollout.allowed[:-1]
        if config.lstm_size:
            samples = {name: x.swapaxes(0, 1) for name, x in {**samples, STATES: np.array(states[:-1])}.items()}
        return {name: x.reshape(-1, *x.shape[2:]) for name, x in samples.items()}, rollout.episodes

    def follow_moments(self, rollout: Mapping[str, Statistics], seen: int) -> None:
        """Moves the running moments, which have `seen` that many of this run's steps, towards a rollout's."""
        if replica := self.context.replicas.get(MOMENTS):
            replica.assign(moments.merged(replica.arrays(), self.config.earlier_steps + seen, rollout))

    def params(self) -> tuple[Params, Params]:
        """The weights that gradients train, and the others."""
        replicas = self.context.replicas
        return replicas[WEIGHTS].params(), replicas[MOMENTS].params() if MOMENTS in replicas else {}

    def differentiate(self, batch: Params, length: int, seeds: tf.Tensor | None = None) -> Step:
        """The gradient of `loss`, in a graph. With an LSTM, the rows are sequences of that length.

        `seeds` repeats the noise of another pass through the user's torso.
        """
        trained, others = self.params()
        params = {**trained, **others}
        effects, (_, std) = SideEffects(seeds=seeds), moments.mean_and_std(params, moments.RETURNS)
        with tf.GradientTape() as tape:
            tape.watch(trained)
            head, values, _ = self.network(params, batch, length, effects)
            loss, report = self.loss(batch, head, values, std)
            loss += effects.penalty
        return Step(tape.gradient(loss, trained, unconnected_gradients="zero"), effects.updates, report)

    def apply(self, step: Step, rate: tf.Tensor, max_norm: float) -> Params:
        """Takes the step, in a graph, with the gradient no longer than `max_norm`. Gives the report."""
        replicas = self.context.replicas
        gradient, norm = clip_by_norm(replicas[WEIGHTS].layout.pack(step.gradients), max_norm)
        replicas[WEIGHTS].apply(gradient, rate)
        if step.updates:
            replicas[MOMENTS].assign({**replicas[MOMENTS].params(), **step.updates})
        return {**step.report, "train/gradient_norm": norm}

    def _reserve(self, envs: int) -> None:
        while len(self.actors) < envs:
            env = environment.for_network(self.context.closing(environment.make_environment(self.config)), self.config)
            self.actors.add(env, int(self.context.rng.integers(2**31)))
            self._states = np.pad(self._states, [(0, 1), (0, 0)])

    def _predict(self, observations: np.ndarray, states: Any) -> tuple[np.ndarray, ...]:
        inputs = environment.as_inputs(observations, self.config).values()
        return self.predictor(*inputs, states) if self.config.lstm_size else self.predictor(*inputs)

    def _arrays(self) -> Arrays:
        return {name: array for replica in self.context.replicas.values() for name, array in replica.snapshot().items()}
