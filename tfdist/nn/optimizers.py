"""TF1's optimisers.

An optimiser holds no state. The caller owns the slots, so one rule serves the variables on a ps and a worker's copy.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf


def clip_by_norm(gradient: tf.Tensor, max_norm: float) -> tuple[tf.Tensor, tf.Tensor]:
    """The gradient, scaled down to `max_norm` if it is longer; and its norm before that."""
    norm = tf.norm(gradient)
    return gradient * (max_norm / tf.maximum(norm, max_norm)), norm


class OptimizerState(NamedTuple):
    """What an optimiser works on: the weights, their slots, and the current value of each of its `powers`."""

    weights: tf.Variable
    slots: Sequence[tf.Variable]
    powers: Sequence[tf.Tensor]


class Optimizer(abc.ABC):
    """An update rule, without locks."""

    @property
    def slots(self) -> dict[str, float]:
        """TF1's name for each per-weight accumulator, and its initial value."""
        return {}

    @property
    def powers(self) -> dict[str, float]:
        """TF1's name for each scalar that starts at the given factor and is multiplied by it after every step."""
        return {}

    @property
    def mean_squares(self) -> dict[str, float]:
        """The slots that are moving averages of the squared gradient, and the decay of each."""
        return {}

    @abc.abstractmethod
    def apply(self, state: OptimizerState, gradient: tf.Tensor, rate: tf.Tensor) -> None:
        """Updates one variable and its slots in place."""

    def apply_to_rows(self, state: OptimizerState, gradient: tf.IndexedSlices, rate: tf.Tensor) -> None:
        """`apply`, given the gradient of some distinct rows. As in TF1's Adam, the others have a gradient of 0."""
        self.apply(state, tf.scatter_nd(gradient.indices[:, None], gradient.values, state.weights.shape), rate)


class _Elementwise(Optimizer):
    """A rule that, as in TF1, leaves a row without a gradient as it is, slots and all."""

    @abc.abstractmethod
    def step(self, slots: Sequence[tf.Tensor], gradient: tf.Tensor, rate: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """What to subtract from the weights, and then each slot's next value."""

    def apply(self, state: OptimizerState, gradient: tf.Tensor, rate: tf.Tensor) -> None:
        step, *values = self.step([slot.read_value() for slot in state.slots], gradient, rate)
        for slot, value in zip(state.slots, values, strict=True):
            slot.assign(value, read_value=False)
        state.weights.assign_sub(step, read_value=False)

    def apply_to_rows(self, state: OptimizerState, gradient: tf.IndexedSlices, rate: tf.Tensor) -> None:
        rows = gradient.indices
        step, *values = self.step([slot.sparse_read(rows) for slot in state.slots], gradient.values, rate)
        for slot, value in zip(state.slots, values, strict=True):
            tf.raw_ops.ResourceScatterUpdate(resource=slot.handle, indices=rows, updates=value)
        tf.raw_ops.ResourceScatterSub(resource=state.weights.handle, indices=rows, updates=step)


@dataclasses.dataclass(frozen=True)
class SGD(_Elementwise):
    """Plain gradient descent: w = w - rate g."""

    def step(self, slots: Sequence[tf.Tensor], gradient: tf.Tensor, rate: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return (rate * gradient,)


@dataclasses.dataclass(frozen=True)
class Momentum(_Elementwise):
    """Gradient descent with momentum.

    a = momentum a + g
    w = w - rate a, or with `nesterov` w - rate (g + momentum a)
    """

    momentum: float = 0.9
    nesterov: bool = False

    @property
    def slots(self) -> dict[str, float]:
        return {"Momentum": 0.0}

    def step(self, slots: Sequence[tf.Tensor], gradient: tf.Tensor, rate: tf.Tensor) -> tuple[tf.Tensor, ...]:
        velocity = self.momentum * slots[0] + gradient
        return rate * (gradient + self.momentum * velocity if self.nesterov else velocity), velocity


@dataclasses.dataclass(frozen=True)
class Adagrad(_Elementwise):
    """Adagrad.

    a = a + g^2
    w = w - rate g / sqrt(a)
    """

    initial_accumulator_value: float = 0.1

    @property
    def slots(self) -> dict[str, float]:
        return {"Adagrad": self.initial_accumulator_value}

    def step(self, slots: Sequence[tf.Tensor], gradient: tf.Tensor, rate: tf.Tensor) -> tuple[tf.Tensor, ...]:
        squares = slots[0] + tf.square(gradient)
        return rate * gradient * tf.math.rsqrt(squares), squares


@dataclasses.dataclass(frozen=True)
class Adam(Optimizer):
    """Adam with epsilon outside the bias correction.

    m = beta1 m + (1 - beta1) g
    v = beta2 v + (1 - beta2) g^2
    w = w - rate sqrt(1 - beta2_power) / (1 - beta1_power) m / (sqrt(v) + epsilon)
    """

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    @property
    def slots(self) -> dict[str, float]:
        return {"Adam": 0.0, "Adam_1": 0.0}

    @property
    def powers(self) -> dict[str, float]:
        return {"beta1_power": self.beta1, "beta2_power": self.beta2}

    @property
    def mean_squares(self) -> dict[str, float]:
        return {"Adam_1": self.beta2}

    def apply(self, state: OptimizerState, gradient: tf.Tensor, rate: tf.Tensor) -> None:
        tf.raw_ops.ResourceApplyAdam(
            var=state.weights.handle,
            m=state.slots[0].handle,
            v=state.slots[1].handle,
            beta1_power=state.powers[0],
            beta2_power=state.powers[1],
            lr=rate,
            beta1=self.beta1,
            beta2=self.beta2,
            epsilon=self.epsilon,
            grad=gradient,
        )


@dataclasses.dataclass(frozen=True)
class RMSProp(_Elementwise):
    """RMSProp with epsilon inside the root and a mean square that starts at 1.

    ms = decay ms + (1 - decay) g^2
    mom = momentum mom + rate g / sqrt(ms + epsilon)
    w = w - mom

    Without momentum, mom only repeats the last step, so it is neither kept nor sent.
    """

    decay: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-10

    @property
    def slots(self) -> dict[str, float]:
        return {"RMSProp": 1.0, "RMSProp_1": 0.0} if self.momentum else {"RMSProp": 1.0}

    @property
    def mean_squares(self) -> dict[str, float]:
        return {"RMSProp": self.decay}

    def step(self, slots: Sequence[tf.Tensor], gradient: tf.Tensor, rate: tf.Tensor) -> tuple[tf.Tensor, ...]:
        mean_square = slots[0] + (tf.square(gradient) - slots[0]) * (1 - self.decay)
        step = rate * gradient * tf.math.rsqrt(mean_square + self.epsilon)
        if not self.momentum:
            return step, mean_square
        step += self.momentum * slots[1]
        return step, mean_square, step
