"""What a kernel is, and how TensorFlow calls one and differentiates through it."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tfdist.tensorflow_internals import with_gradient


class Kernel(abc.ABC):
    """A layer's arithmetic on NumPy arrays, with its gradient written out.

    Attributes:
        outputs: How many results the layer has.
        residuals: How many more arrays `forward` returns, for `backward` alone.
        bfloat16: Whether it may round the factors of its products to bfloat16.
    """

    outputs: ClassVar[int] = 1
    residuals: ClassVar[int] = 0

    def __init__(self, layer: Any, bfloat16: bool = False) -> None:
        self.layer, self.bfloat16 = layer, bfloat16

    def fits(self) -> bool:
        """Whether the kernel can compute this very layer."""
        return True

    @abc.abstractmethod
    def forward(self, *arguments: np.ndarray) -> Sequence[np.ndarray]:
        """The outputs and then the residuals, given the arguments of the layer's `forward`."""

    @abc.abstractmethod
    def backward(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        """Each argument's gradient, given the arguments, what `forward` returned, and each output's gradient."""

    def on_arrays(self, *arguments: Any) -> Any:
        """Stands in for the layer's `forward` outside TensorFlow."""
        results = self.forward(*map(np.asarray, arguments))
        return results[0] if self.outputs == 1 else tuple(results[: self.outputs])

    def in_graph(self, *arguments: tf.Tensor, known: tf.Tensor | None = None) -> Any:
        """Stands in for the layer's `forward` in a graph. TensorFlow hands over its buffers without copying them.

        Args:
            known: The output, if the layer has just one and an earlier pass has computed it.
        """
        definition = tf.function(self.layer.forward, autograph=False).get_concrete_function(*arguments)
        constant_input = getattr(self.layer, "pixels", False)

        def layer(*arguments: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
            results = _call(self.forward, arguments, self.outputs + self.residuals) if known is None else [known]
            _set_shapes(results, tf.nest.flatten(definition.structured_outputs))

            def gradient(*d_outputs: tf.Tensor) -> list[tf.Tensor | None]:
                gradients = _call(self.backward, [*arguments, *results, *d_outputs], len(arguments))
                _set_shapes(gradients, arguments)
                return [None, *gradients[1:]] if constant_input else [*gradients]

            return tf.nest.pack_sequence_as(definition.structured_outputs, results[: self.outputs]), gradient

        return with_gradient(layer, *arguments)


def _call(function: Callable[..., Any], tensors: Sequence[tf.Tensor], results: int) -> list[tf.Tensor]:
    quiet = np.errstate(all="ignore")(function)  # Reporting a NaN is the trainer's job.
    return tf.nest.flatten(tf.numpy_function(quiet, list(tensors), [tf.float32] * results, stateful=False))


def _set_shapes(tensors: Sequence[tf.Tensor], like: Sequence[tf.Tensor]) -> None:
    for tensor, model in zip(tensors, like, strict=False):
        tensor.set_shape(model.shape)
