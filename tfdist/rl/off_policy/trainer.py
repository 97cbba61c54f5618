"""Actors that fill the learner's replay, and a learner that samples it and keeps a target network."""

import abc
import dataclasses
import functools
import math
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tfdist import limits
from tfdist.checkpoint import Checkpoint
from tfdist.checkpoint.names import TARGET_SCOPE
from tfdist.cluster.groups import Group
from tfdist.cluster.worker import WorkerContext
from tfdist.nn.compiler import Compiler
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.optimizers import Adam
from tfdist.nn.torso import SideEffects
from tfdist.nn.xla import Fused
from tfdist.rl.actor_learner import ActorLearnerSystem, ActorLearnerWorker, Pace
from tfdist.rl.agent import environment, moments
from tfdist.rl.agent.config import OBSERVATIONS
from tfdist.rl.agent.environment import NUMBERS
from tfdist.rl.agent.system import MOMENTS, WEIGHTS, AgentSystem
from tfdist.rl.data_parallel import SampleMoments
from tfdist.rl.distributions import restrict
from tfdist.rl.learner import Learner
from tfdist.rl.off_policy.config import OffPolicyConfig
from tfdist.rl.off_policy.saving import ReplaySaverHook
from tfdist.rl.replay import Packer, Replay
from tfdist.rl.trajectory import Decision, PolicyInput, Trajectory
from tfdist.settings import Sources
from tfdist.training.hooks import Hook

C = TypeVar("C", bound=OffPolicyConfig)

TARGET = "target"  # The target network's group.
_NEXT = "next_"
_MOST_UPDATES_PER_CALL, _MOST_BYTES_PER_CALL = 32, 4 << 20


class ReplayLoss(NamedTuple):
    """The `loss` to minimise, each transition's `errors` [N], from which its priority follows, and scalars by tag."""

    loss: tf.Tensor
    errors: tf.Tensor
    report: Params


def next_inputs(batch: Params) -> Params:
    """The network's inputs for what each transition led to."""
    return {name.removeprefix(_NEXT): x for name, x in batch.items() if name.startswith(_NEXT)}


class OffPolicySystem(ActorLearnerSystem[C], AgentSystem[C]):
    """A subclass gives its classes and `loss`.

    Attributes:
        untargeted: What the names begin with of the weights that the target network does not need.
    """

    worker_class: ClassVar[type["OffPolicyWorker[Any]"]]
    policy_groups = (WEIGHTS, MOMENTS)
    untargeted: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def loss(self, params: Params, target: Params, batch: Params, effects: SideEffects) -> ReplayLoss:
        """The loss of a minibatch. It is traced on the learner.

        Args:
            params: The weights that are trained, with the moments.
            target: The same, with the target network's weights in place of the others.
            batch: The network's inputs, those of `next_inputs`, and the rest of `Replay.sample` with `weights`.
            effects: For the one pass through a user's torso that is to train it.
        """

    @classmethod
    @abc.abstractmethod
    def suit(cls, config: C, sources: Sources[C]) -> C:
        """Refuses actions of the wrong kind, and fills in the defaults that follow the spaces or the budget."""

    @classmethod
    def derive(cls, config: C, checkpoint: Checkpoint | None, sources: Sources[C]) -> C:
        config = super().configure(super().derive(config, checkpoint, sources), checkpoint)
        config = sources.fill(config, envs_per_worker=max(config.envs_per_worker, config.env_threads))
        return cls.suit(config, sources)

    @classmethod
    def undivided_memory(cls, config: C) -> dict[str, int]:
        return dict([_replay_need(config)])

    @classmethod
    def configure(cls, config: C, checkpoint: Checkpoint | None) -> C:
        """Some defaults follow the environment's spaces, so `derive` has read them already."""
        return config

    @classmethod
    def new_worker(cls, config: C, context: WorkerContext) -> "OffPolicyWorker[C]":
        return cls.worker_class(config, context, cls(config))

    @classmethod
    def trained_group(cls, config: C, weights: Arrays) -> Group:
        return Group(WEIGHTS, weights, Adam(epsilon=config.adam_epsilon))

    @classmethod
    def groups(cls, config: C) -> Sequence[Group]:
        trained, *others = super().groups(config)
        copies = {TARGET_SCOPE + name: x for name, x in trained.weights.items() if not name.startswith(cls.untargeted)}
        return [trained, *others, Group(TARGET, copies)]

    def pace(self) -> Pace:
        """The learner takes a trajectory's updates at once, in units of a second or so. Actors may be two ahead."""
        config = self.config
        earned = math.ceil(config.envs_per_worker * config.rollout_steps * config.updates_per_step)
        most = 32 if config.images else 128
        return Pace(1 / config.updates_per_step, min(earned, most), most, 2 * earned)

    def hooks(self) -> Sequence[Hook]:
        return [*super().hooks(), *([ReplaySaverHook(self.ask_learner)] if self.config.save_replay else [])]


class ReplayBuffer:
    """The learner's buffer.

    Attributes:
        token: Tells the chief whether this is the replay that it has been saving.
        unseen: The moments of the observations that have come since the running moments last moved.
    """

    def __init__(self, config: OffPolicyConfig) -> None:
        limits.require_memory(*_replay_need(config))  # The learner's machine may be smaller than the chief's.
        self.replay = Replay(
            config.capacity,
            config.n_step,
            config.gamma,
            priority_exponent=config.priority_exponent,
            stack=config.stack,
            observation=environment.observation_type(config),
        )
        self.token = uuid.uuid4().hex[:8]
        self.unseen: list[SampleMoments] = []

    def add(self, message: dict[str, Any]) -> None:
        """Takes what `OffPolicyWorker.message` gave."""
        self.replay.extend(message["steps"])
        self.unseen += [SampleMoments(*each) for each in message["moments"]]


class OffPolicyWorker(ActorLearnerWorker[C]):
    """A subclass says how an actor explores."""

    shares_cores = False  # Nearly all the arithmetic is the learner's, and actors spend their time waiting for it.

    def __init__(self, config: C, context: WorkerContext, system: OffPolicySystem[C]) -> None:
        super().__init__(config, context)
        self.system, self.network = system, system.network
        self._compiler = Compiler(self.network, config.kernels, context.rng)
        self._heads = self._compiler.predictor(self.network.policy_step, self._policy_weights)
        self._packer = Packer(config.stack)
        self.start_playing(functools.partial(environment.make_for_network, config), self._policy)
        # One call into TensorFlow takes many updates, since the call costs more than a small network's update does.
        fitting = _MOST_BYTES_PER_CALL // (2 * config.batch_size * config.observation_bytes)
        self._updates_per_call = min(max(fitting, 1), _MOST_UPDATES_PER_CALL)
        self._errors = tf.Variable(tf.zeros([self._updates_per_call, config.batch_size]), trainable=False)
        self._learner: Learner | None = None

    @abc.abstractmethod
    def explore(self, heads: np.ndarray, seen: PolicyInput) -> np.ndarray:
        """The actions that an actor takes, [N, numbers], in the distribution's own terms."""

    def noise(self, rows: int) -> dict[str, np.ndarray]:
        """Random numbers that the loss needs, which are added to a batch of so many transitions."""
        return {}

    def message(self, trajectory: Trajectory) -> dict[str, Any]:
        self._heads.refresh()
        config, observed = self.config, []
        trajectory = dataclasses.replace(trajectory, actions=trajectory.outputs["actions"])
        if config.discrete and trajectory.masks is None:  # A mask may come at any time, and the update is traced once.
            everything = np.ones((*trajectory.observations.shape[:2], self.network.distribution.width), bool)
            trajectory = dataclasses.replace(trajectory, masks=everything)
        if OBSERVATIONS in config.moment_shapes and trajectory.valid.any():
            numbers = environment.as_inputs(trajectory.observations[:-1], config)[NUMBERS][trajectory.valid]
            observed = [SampleMoments.of(numbers.reshape(len(numbers), -1))]
        return {"steps": self._packer(trajectory), "moments": observed}

    def new_buffer(self) -> ReplayBuffer:
        return ReplayBuffer(self.config)

    def backlog(self) -> float:
        config = self.config
        return min(len(self.buffer.replay) - min(config.warm_up_steps, config.capacity), 0)

    def update(self, updates: int, learning_rate: float) -> Mapping[str, Any]:
        config, buffer = self.config, self.buffer
        if buffer.unseen:
            replica, seen = self.context.replicas[MOMENTS], config.earlier_steps + self.step
            new = {OBSERVATIONS: SampleMoments.pooled(buffer.unseen)}
            replica.assign(moments.merged(replica.arrays(), seen, new))
            buffer.unseen.clear()
        for first in range(0, updates, self._updates_per_call):
            scalars = self._learn(buffer.replay, min(self._updates_per_call, updates - first), learning_rate)
        return scalars | {"train/replay_size": len(buffer.replay)}

    def replay_token(self) -> str:
        """This and the next three are the units of work that `ReplaySaverHook` sends to the learner."""
        return self.buffer.token

    def clear_replay(self) -> str:
        """Starts an empty replay, and returns its token."""
        self.context.inbox.clear()
        self.context.kept["buffer"] = self.new_buffer()
        return self.buffer.token

    def restore_replay(self, steps: Arrays) -> tuple[int, str]:
        """Adds the steps of a file. Returns how many the replay has been given, and what is wrong with these if any."""
        config, distribution, replay = self.config, self.network.distribution, self.buffer.replay
        action = np.dtype((distribution.dtype, (len(config.action_bounds),)))
        if not (fault := replay.fault_in(steps, action, distribution.width if config.discrete else 0)):
            replay.extend(steps)
        return replay.added, fault

    def export_replay(self, first: int, stop: int, saved: int) -> dict[str, Any] | None:
        """The steps of a file, or None if there is none beyond the number `saved`."""
        replay = self.buffer.replay
        return {"steps": replay.export(first, stop), "stop": min(stop, replay.added)} if replay.added > saved else None

    def _policy(self, seen: PolicyInput) -> Decision:
        heads = self._heads(*environment.as_inputs(seen.observations, self.config).values())
        actions = self.explore(restrict(heads, seen.masks), seen).astype(self.network.distribution.dtype)
        return Decision(self.network.distribution.for_env(actions), {"actions": actions})

    def _policy_weights(self) -> Arrays:
        replicas = [replica for name, replica in self.context.replicas.items() if name in self.system.policy_groups]
        return {name: array for replica in replicas for name, array in replica.snapshot().items()}

    def _learn(self, replay: Replay, updates: int, learning_rate: float) -> dict[str, Any]:
        """Draws all the minibatches at once, and learns from them in one call."""
        config, rows = self.config, updates * self.config.batch_size
        remaining = max(1 - self.step / max(config.total_steps, 1), 0)
        batch = replay.sample(rows, self.context.rng, 1 - (1 - config.importance_exponent) * remaining)
        places = batch.pop("places", None)
        batch |= environment.as_inputs(batch.pop("observations"), config) | self.noise(rows)
        batch |= {_NEXT + name: x for name, x in environment.as_inputs(batch.pop("next_observations"), config).items()}
        batch.setdefault("weights", np.ones(rows, np.float32))
        batch["minibatch"] = np.arange(updates).repeat(config.batch_size)
        if self._learner is None:
            self._learner = self.context.closing(self._new_learner({name: x[:1].copy() for name, x in batch.items()}))
        scalars = self._learner.run(batch, np.arange(rows).reshape(updates, -1), np.full(updates, learning_rate))
        if places is not None:
            replay.prioritise(places, self._errors.numpy()[:updates].ravel())
        return scalars

    def _new_learner(self, example: Arrays) -> Learner:
        config, replicas = self.config, self.context.replicas

        @Fused
        def move_target() -> None:
            online, target = replicas[WEIGHTS].params(), replicas[TARGET].params()
            gaps = {name: online[name.removeprefix(TARGET_SCOPE)] - x for name, x in target.items()}
            replicas[TARGET].assign({name: x + config.target_rate * gaps[name] for name, x in target.items()})

        def objective(params: Params, batch: Params, effects: SideEffects) -> tuple[tf.Tensor, Params]:
            move_target()
            target = {name.removeprefix(TARGET_SCOPE): x for name, x in replicas[TARGET].params().items()}
            loss, errors, report = self.system.loss(params, {**params, **target}, batch, effects)
            if config.priority_exponent:  # A call reports only its last minibatch, but every one has new priorities.
                self._errors.scatter_nd_update(batch["minibatch"][:1, None], tf.stop_gradient(errors)[None])
            return loss, report

        return Learner(
            objective,
            self._compiler,
            replicas[WEIGHTS],
            replicas.get(MOMENTS),
            max_norm=config.max_grad_norm,
            example=example,
            batch_size=config.batch_size,
            steps_per_call=self._updates_per_call,
        )


def _replay_need(config: OffPolicyConfig) -> tuple[str, int]:
    size = Replay.bytes_needed(config.capacity, config.observation_bytes, config.stack, 4 * len(config.action_bounds))
    return f"a replay of --replay_size={config.capacity} steps", size
