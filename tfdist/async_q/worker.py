"""A worker's loop: its actors fill a batch, and the batch updates its copy of the weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.async_q import losses, schedules
from tfdist.async_q.actor import Actor, epsilon_greedy
from tfdist.async_q.architecture import TARGET_SCOPE
from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.environment import make_game
from tfdist.async_q.network import Activations, q_values
from tfdist.async_q.statistics import Statistics
from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.nn.layout import Params

ONLINE, TARGET = "online", "target"


class AsyncQWorker(Worker[AsyncQConfig]):
    """Steps several actors together, so that one forward pass serves them all.

    The weights do not change while a batch is collected. The pass that chose each action is therefore the very pass
    that the gradient needs, and its activations are kept instead of being computed twice.
    """

    def __init__(self, config: AsyncQConfig, context: WorkerContext) -> None:
        super().__init__(config, context)
        self._online, self._target = context.replicas[ONLINE], context.replicas[TARGET]
        # Cutting a matrix out of a replica's flat vector copies it, so it is done once for all the passes that follow.
        self._params = {name: tf.Variable(array) for name, array in self._online.arrays().items()}
        self._target_params = {name: tf.Variable(variable) for name, variable in self._params.items()}
        self._unpack, _ = _compile(self._trace_unpack)
        self._floors = schedules.draw_floors(config, context.rng)
        self._actors = []
        for index, seed in enumerate(context.rng.integers(2**31, size=config.actors).tolist()):
            shown = config.display and index == 0
            game = make_game(config, training=True, render_mode="human" if shown else None)
            self._actors.append(Actor(game, config, seed))

        # These calls change the replica, which every unit overwrites before it starts.
        states = tf.zeros([config.train_frequency, *config.state_shape], self._actors[0].state.dtype)
        self._forward, (_, hidden) = _compile(self._trace_forward, states[: config.actors])
        activations = [hidden] * (config.train_frequency // config.actors)
        outcomes = tf.zeros([config.train_frequency, 3])
        self._update, _ = _compile(self._trace_update, states, activations, outcomes, states, tf.zeros([]))

    def learn(self, step: int, updates: int) -> dict[str, Any]:
        """Collects and learns from `updates` batches, with the schedules starting at the global `step`."""
        self._unpack()
        statistics = Statistics()
        for _ in range(updates):
            self._learn_batch(step + statistics.steps, statistics)
        return vars(statistics)

    def _learn_batch(self, global_step: int, statistics: Statistics) -> None:
        config = self.config
        exploration = schedules.exploration(config, self._floors, global_step)
        states: list[np.ndarray] = []
        activations, actions, steps = [], [], []
        for _ in range(config.train_frequency // config.actors):
            states += [actor.state for actor in self._actors]
            q, hidden = self._forward(tf.constant(np.stack(states[-config.actors :])))
            chosen = epsilon_greedy(q.numpy(), exploration, self.context.rng).tolist()
            steps += [actor.act(action) for actor, action in zip(self._actors, chosen, strict=True)]
            activations.append(hidden)
            actions += chosen
        outcomes = [(action, step.reward, step.terminal) for action, step in zip(actions, steps, strict=True)]
        loss, mean_q = self._update(
            tf.constant(np.stack(states)),
            activations,
            tf.constant(np.array(outcomes, np.float32)),
            tf.constant(np.stack([step.state for step in steps])),
            tf.constant(np.array(schedules.learning_rate(config, global_step), np.float32)),
        ).numpy()
        statistics.add_batch(steps, float(loss), float(mean_q))

    def _trace_unpack(self) -> None:
        _assign(self._params, self._online.params())
        _assign(self._target_params, self._target.params(), TARGET_SCOPE)

    def _trace_forward(self, states: tf.Tensor) -> tuple[tf.Tensor, Activations]:
        return q_values(self._params, states)

    def _trace_update(
        self,
        states_tm1: tf.Tensor,
        activations: Sequence[Activations],
        outcomes: tf.Tensor,
        states_t: tf.Tensor,
        learning_rate: tf.Tensor,
    ) -> tf.Tensor:
        config, online = self.config, self._params
        actions_tm1, rewards_t, terminals_t = tf.unstack(outcomes, axis=1)
        batch = losses.Batch(states_tm1, tf.cast(actions_tm1, tf.int32), rewards_t, terminals_t > 0, states_t)
        known = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *activations)
        targets = losses.targets(online, self._target_params, batch, config.discount, config.double_q)
        loss, q, gradients = losses.loss_and_gradients(online, batch, targets, known)
        self._online.apply(losses.clip_each(gradients, config.clip_norm), learning_rate)
        _assign(online, self._online.params())
        return tf.stack([loss, tf.reduce_mean(q)])

    def close(self) -> None:
        """Releases the environments."""
        for actor in self._actors:
            actor.close()


def _assign(variables: Mapping[str, tf.Variable], values: Params, scope: str = "") -> None:
    for name, variable in variables.items():
        variable.assign(values[scope + name], read_value=False)


def _compile(function: Callable[..., Any], *example: Any) -> tuple[Callable[..., Any], Any]:
    """Compiles `function` for arguments like these, and calls it once.

    Fixing the shapes spares each later call half a millisecond of looking for the right trace.
    """
    specs = tf.nest.map_structure(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), example)
    compiled = tf.function(function, jit_compile=True, autograph=False).get_concrete_function(*specs)
    return compiled, compiled(*example)
