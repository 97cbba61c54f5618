"""The dense layer, on BLAS."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.nn.cpu.kernel import Kernel
from tfdist.nn.cpu.products import HAS_AVX512
from tfdist.nn.layout import aligned_empty

# A matrix product repacks the whole matrix first. For this many rows or fewer, it is quicker to take them one by one.
_FEW_ROWS = 3
_SMALL_MATRIX = 100_000  # Below this many weights, a call from a graph into Python costs more than BLAS saves.
# With AVX-512, TensorFlow's own product is at least as quick as BLAS for this many rows or more. Without AVX-512, BLAS
# wins at any size, because TensorFlow spends most of the input's gradient on repacking the matrix.
_MANY_ROWS = 32


class DenseKernel(Kernel):
    """`layers.Dense`."""

    def fits(self) -> bool:
        return self.layer.activation in (None, "relu", "tanh")

    def in_graph(self, *arguments: tf.Tensor, known: tf.Tensor | None = None) -> Any:
        small = self.layer.inputs * self.layer.outputs < _SMALL_MATRIX
        many = HAS_AVX512 and known is None and (arguments[0].shape[0] or _MANY_ROWS) >= _MANY_ROWS
        return self.layer.forward(*arguments) if small or many else super().in_graph(*arguments, known=known)

    def forward(self, *arguments: np.ndarray) -> list[np.ndarray]:
        x, kernel, bias = arguments
        y = product(x.reshape(len(x), len(kernel)), kernel)
        y += bias
        if self.layer.activation == "relu":
            np.maximum(y, 0, out=y)
        elif self.layer.activation == "tanh":
            np.tanh(y, out=y)
        return [y]

    def backward(self, *arrays: np.ndarray) -> list[np.ndarray]:
        x, kernel, _, y, dy = arrays
        if self.layer.activation == "relu":
            dy = dy * (y > 0)
        elif self.layer.activation == "tanh":
            dy = dy * (1 - y**2)
        dx = np.matmul(dy, kernel.T, out=aligned_empty(len(x), len(kernel)))
        d_kernel = np.matmul(x.reshape(dx.shape).T, dy, out=aligned_empty(*kernel.shape))
        return [dx.reshape(x.shape), d_kernel, dy.sum(axis=0)]


def product(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """rows @ matrix."""
    if 1 < len(rows) <= _FEW_ROWS and matrix.size >= _SMALL_MATRIX:
        return (rows[:, None] @ matrix)[:, 0]
    return np.dot(rows, matrix)  # For a small result, `@` would keep Python's lock from the other threads.
