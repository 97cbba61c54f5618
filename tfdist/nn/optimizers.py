"""TF1's Adam and RMSProp.

An optimiser holds no state. The caller owns the slots, so one rule serves the variables on a ps and a worker's copy.
"""

import abc
import dataclasses
from collections.abc import Sequence

import tensorflow as tf


def clip_by_norm(gradient: tf.Tensor, max_norm: float) -> tuple[tf.Tensor, tf.Tensor]:
    """The gradient, scaled down to `max_norm` if it is longer; and its norm before that."""
    norm = tf.norm(gradient)
    return gradient * (max_norm / tf.maximum(norm, max_norm)), norm


class Optimizer(abc.ABC):
    """An update rule, without locks."""

    @property
    @abc.abstractmethod
    def slots(self) -> dict[str, float]:
        """TF1's name for each per-weight accumulator, and its initial value."""

    @property
    def powers(self) -> dict[str, float]:
        """TF1's name for each scalar that starts at the given factor and is multiplied by it after every step."""
        return {}

    @property
    def mean_squares(self) -> dict[str, float]:
        """The slots that are moving averages of the squared gradient, and the decay of each."""
        return {}

    @abc.abstractmethod
    def apply(
        self,
        weights: tf.Variable,
        slots: Sequence[tf.Variable],
        powers: Sequence[tf.Tensor],
        gradient: tf.Tensor,
        learning_rate: tf.Tensor,
    ) -> None:
        """Updates one variable and its slots in place."""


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

    def apply(
        self,
        weights: tf.Variable,
        slots: Sequence[tf.Variable],
        powers: Sequence[tf.Tensor],
        gradient: tf.Tensor,
        learning_rate: tf.Tensor,
    ) -> None:
        tf.raw_ops.ResourceApplyAdam(
            var=weights.handle,
            m=slots[0].handle,
            v=slots[1].handle,
            beta1_power=powers[0],
            beta2_power=powers[1],
            lr=learning_rate,
            beta1=self.beta1,
            beta2=self.beta2,
            epsilon=self.epsilon,
            grad=gradient,
        )


@dataclasses.dataclass(frozen=True)
class RMSProp(Optimizer):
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

    def apply(
        self,
        weights: tf.Variable,
        slots: Sequence[tf.Variable],
        powers: Sequence[tf.Tensor],
        gradient: tf.Tensor,
        learning_rate: tf.Tensor,
    ) -> None:
        mean_square = slots[0] + (tf.square(gradient) - slots[0]) * (1 - self.decay)
        slots[0].assign(mean_square, read_value=False)
        step = learning_rate * gradient * tf.math.rsqrt(mean_square + self.epsilon)
        if self.momentum:
            step += self.momentum * slots[1]
            slots[1].assign(step, read_value=False)
        weights.assign_sub(step, read_value=False)
