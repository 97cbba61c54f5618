"""A worker's network. Like each of the original's threads, it acts and takes gradients with one snapshot of weights."""

import numpy as np
import tensorflow as tf

from tfdist.cluster.replica import Replica
from tfdist.nn.layout import Params
from tfdist.unreal import losses, network
from tfdist.unreal.batch import Batch
from tfdist.unreal.config import UnrealConfig

_compiled = tf.function(jit_compile=True, autograph=False)


class Learner:
    """Chooses actions for several actors at once, and applies their gradients to the worker's replica."""

    def __init__(self, config: UnrealConfig, replica: Replica, inputs: list[tuple[np.ndarray, ...]]) -> None:
        """`inputs` is an example for `act`, with as many rows as it will ever be given."""
        self._config = config
        self._width = len(inputs)
        # Separate variables, because slicing the replica's flat vector would copy the weights at every step.
        self._snapshot = {name: tf.Variable(array, trainable=False) for name, array in replica.arrays().items()}

        def synchronise() -> None:
            for name, tensor in replica.params().items():
                self._snapshot[name].assign(tensor, read_value=False)

        def act(frames: tf.Tensor, action_reward: tf.Tensor, c: tf.Tensor, h: tf.Tensor) -> tuple[tf.Tensor, ...]:
            c, h = network.step(self._snapshot, frames, action_reward, (c, h))
            return network.policy(self._snapshot, h), network.value(self._snapshot, h), c, h

        self._synchronise = _compiled(synchronise).get_concrete_function()
        self._act = _compiled(act).get_concrete_function(*self._stack(inputs))
        self._apply = _compiled(replica.apply).get_concrete_function(
            tf.TensorSpec([replica.layout.size]), tf.TensorSpec([])
        )

    def synchronise(self) -> None:
        """Takes the snapshot from the replica."""
        self._synchronise()

    def act(self, inputs: list[tuple[np.ndarray, ...]]) -> list[tuple[np.ndarray, ...]]:
        """The probabilities, value, c and h for each of `Actor.inputs`."""
        outputs = [output.numpy()[: len(inputs)] for output in self._act(*self._stack(inputs))]
        return list(zip(*outputs, strict=True))

    def gradient(self, batch: Batch, step: int) -> tuple[tf.Tensor, dict[str, float]]:
        """The clipped gradient at the snapshot, packed; and the terms of the loss, with the norm before clipping."""
        params = [(name, variable.value()) for name, variable in self._snapshot.items()]
        config = self._config
        factors = [config.discount(step), config.gamma_pc, config.entropy_weight(step), config.pixel_change_lambda]
        gradient, numbers = _clipped_gradient(
            params, batch, np.array(factors, np.float32), config.corrected, config.grad_norm_clip
        )
        return gradient, {name: float(number) for name, number in numbers.items()}

    def apply(self, gradient: tf.Tensor, learning_rate: float) -> None:
        """Steps the replica. The snapshot stays as it is."""
        self._apply(gradient, tf.constant(learning_rate, tf.float32))

    def _stack(self, inputs: list[tuple[np.ndarray, ...]]) -> list[tf.Tensor]:
        padded = inputs + inputs[:1] * (self._width - len(inputs))  # Each width would be compiled afresh.
        return [tf.constant(np.stack(column)) for column in zip(*padded, strict=True)]


@_compiled
def _clipped_gradient(
    named: list[tuple[str, tf.Tensor]], batch: Batch, factors: tf.Tensor, corrected: bool, clip: float
) -> tuple[tf.Tensor, Params]:
    """Given the weights, in the replica's order, so that a process compiles it once for all its threads."""
    params = dict(named)
    with tf.GradientTape() as tape:
        tape.watch(params)
        terms = losses.loss_terms(params, batch, losses.Factors(*tf.unstack(factors)), corrected)
        total = tf.add_n(list(terms.values()))
    gradient = tf.concat([tf.reshape(part, [-1]) for part in tape.gradient(total, list(params.values()))], axis=0)
    norm = tf.norm(gradient)
    return gradient * (clip / tf.maximum(clip, norm)), {**terms, "gradient_norm": norm}
