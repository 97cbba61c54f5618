"""A worker's two networks: Q values for its actors, and the update of its copy of the weights."""

import abc
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfdist.async_q import losses, network, numpy_network
from tfdist.async_q.architecture import TARGET_SCOPE
from tfdist.async_q.config import AsyncQConfig
from tfdist.cluster.replica import Replica
from tfdist.nn.layout import Params
from tfdist.nn.numpy_layers import Layers


class Learner(abc.ABC):
    """Acts and learns with the online replica, towards the target replica's values."""

    def __init__(self, config: AsyncQConfig, online: Replica, target: Replica) -> None:
        self._config = config
        self._online = online
        self._target = target

    @abc.abstractmethod
    def synchronise(self) -> None:
        """Takes up what the replicas have pulled."""

    @abc.abstractmethod
    def forward(self, states: np.ndarray) -> np.ndarray:
        """The Q values of one state for each actor."""

    @abc.abstractmethod
    def update(self, batch: losses.Batch, learning_rate: float) -> tuple[float, float]:
        """Steps the online replica. Returns the loss and the mean Q."""


class CpuLearner(Learner):
    """Runs the networks in NumPy, and only the optimiser in TensorFlow."""

    def __init__(self, config: AsyncQConfig, online: Replica, target: Replica) -> None:
        super().__init__(config, online, target)
        self._layers, self._target_layers = Layers(online.layout), Layers(online.layout)

    def synchronise(self) -> None:
        self._layers.load(self._online.vector())
        self._target_layers.load(self._target.vector())

    @np.errstate(all="ignore")  # The trainer reports a NaN.
    def forward(self, states: np.ndarray) -> np.ndarray:
        return numpy_network.q_values(self._layers, states)[0]

    @np.errstate(all="ignore")
    def update(self, batch: losses.Batch, learning_rate: float) -> tuple[float, float]:
        """The same arithmetic as in `losses`."""
        config, layers, rows = self._config, self._layers, np.arange(len(batch.actions_tm1))
        q_t = numpy_network.q_values(self._target_layers, batch.states_t)[0]
        ranking = numpy_network.q_values(layers, batch.states_t)[0] if config.double_q else q_t
        targets = batch.rewards_t + np.where(batch.terminals_t, 0, config.discount * q_t[rows, ranking.argmax(axis=1)])

        q_tm1, _, pullback = numpy_network.q_values(layers, batch.states_tm1)
        errors = targets - q_tm1[rows, batch.actions_tm1]
        dq = np.zeros_like(q_tm1)
        dq[rows, batch.actions_tm1] = -2 * errors / len(rows)
        pullback(dq)
        for gradient in layers.gradients.values():
            if (norm := np.linalg.norm(gradient)) > config.clip_norm:
                gradient *= config.clip_norm / norm
        self._online.step(layers.gradient, learning_rate)
        layers.load(self._online.vector())
        return float(np.mean(errors**2)), float(q_tm1.mean())


class GpuLearner(Learner):
    """Runs everything under XLA."""

    def __init__(self, config: AsyncQConfig, online: Replica, target: Replica) -> None:
        super().__init__(config, online, target)
        # Cutting a matrix out of a replica's flat vector copies it, so it is done once for all the passes that follow.
        self._params = {name: tf.Variable(array) for name, array in online.arrays().items()}
        self._target_params = {name: tf.Variable(variable) for name, variable in self._params.items()}
        compiled = tf.function(jit_compile=True, autograph=False)
        self._synchronise, self._update = compiled(self._trace_synchronise), compiled(self._trace_update)
        self._forward = compiled(lambda states: network.q_values(self._params, states)[0])

    def synchronise(self) -> None:
        self._synchronise()

    def forward(self, states: np.ndarray) -> np.ndarray:
        return self._forward(states).numpy()

    def update(self, batch: losses.Batch, learning_rate: float) -> tuple[float, float]:
        loss, mean_q = self._update(batch, np.array(learning_rate, np.float32)).numpy().tolist()
        return loss, mean_q

    def _trace_synchronise(self) -> None:
        _assign(self._params, self._online.params())
        _assign(self._target_params, self._target.params(), TARGET_SCOPE)

    def _trace_update(self, batch: losses.Batch, learning_rate: tf.Tensor) -> tf.Tensor:
        config, online = self._config, self._params
        targets = losses.targets(online, self._target_params, batch, config.discount, config.double_q)
        loss, q, gradients = losses.loss_and_gradients(online, batch, targets)
        self._online.apply(losses.clip_each(gradients, config.clip_norm), learning_rate)
        _assign(online, self._online.params())
        return tf.stack([loss, tf.reduce_mean(q)])


def _assign(variables: Mapping[str, tf.Variable], values: Params, scope: str = "") -> None:
    for name, variable in variables.items():
        variable.assign(values[scope + name], read_value=False)
