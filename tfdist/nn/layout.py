"""Named tensors laid end to end in one vector, which crosses the network and meets an optimiser in one piece."""

import itertools
import math
from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
import tensorflow as tf

Arrays = Mapping[str, np.ndarray]
Params = Mapping[str, tf.Tensor]

_ALIGNMENT = 64


class Layout:
    """Where each named float32 tensor lies in a flat vector."""

    def __init__(self, arrays: Arrays) -> None:
        self.shapes = {name: np.shape(array) for name, array in arrays.items()}
        sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        # Those that would push the next one off alignment come last.
        order = sorted(sizes, key=lambda name: 4 * sizes[name] % _ALIGNMENT != 0)
        ends = list(itertools.accumulate([sizes[name] for name in order], initial=0))
        self.size = ends[-1]
        self._places = {name: slice(*span) for name, span in zip(order, itertools.pairwise(ends), strict=True)}

    def pack(self, tensors: Params) -> tf.Tensor:
        """Joins the tensors of this layout; any others in `tensors` are ignored."""
        return tf.concat([tf.reshape(tensors[name], [-1]) for name in self._places], axis=0)

    def unpack(self, vector: tf.Tensor) -> dict[str, tf.Tensor]:
        """Inverts `pack`. A piece that starts at an aligned address is not copied."""
        return {name: tf.reshape(vector[self._places[name]], shape) for name, shape in self.shapes.items()}

    def pack_arrays(self, arrays: Arrays) -> np.ndarray:
        """`pack` in NumPy."""
        return np.concatenate([np.ravel(arrays[name]) for name in self._places], dtype=np.float32)

    def unpack_arrays(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """`unpack` in NumPy. The results are views of `vector`."""
        return {name: vector[self._places[name]].reshape(shape) for name, shape in self.shapes.items()}


def aligned_empty(*shape: int, dtype: npt.DTypeLike = np.float32) -> np.ndarray:
    """An array so aligned that TensorFlow takes it from a `tf.numpy_function` without copying it."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
