"""Named tensors laid end to end in one vector, which crosses the network and meets an optimiser in one piece."""

import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np
import numpy.typing as npt
import tensorflow as tf

Arrays = Mapping[str, np.ndarray]
Params = Mapping[str, tf.Tensor]
Constraints = Mapping[str, Callable[[tf.Tensor], tf.Tensor]]

_ALIGNMENT = 64


class Layout:
    """Where each named float32 tensor lies in a flat vector."""

    def __init__(self, arrays: Arrays) -> None:
        self.shapes = {name: np.shape(array) for name, array in arrays.items()}
        sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        # TensorFlow copies a slice that is not aligned. So the tensors whose sizes keep the alignment come first.
        self._runs = [
            {name: size for name, size in sizes.items() if (4 * size % _ALIGNMENT == 0) == aligned}
            for aligned in (True, False)
        ]
        order = [name for run in self._runs for name in run]
        ends = list(itertools.accumulate([sizes[name] for name in order], initial=0))
        self.size = ends[-1]
        self._places = {name: slice(*span) for name, span in zip(order, itertools.pairwise(ends), strict=True)}

    def pack(self, tensors: Params) -> tf.Tensor:
        """Joins the tensors of this layout; any others in `tensors` are ignored."""
        flat = tf.constant([-1])
        pieces = [tf.convert_to_tensor(tensors[name]) for name in self._places]
        return tf.concat([x if x.shape.rank == 1 else tf.reshape(x, flat) for x in pieces], axis=0)

    def unpack(self, vector: tf.Tensor) -> dict[str, tf.Tensor]:
        """Inverts `pack`. The aligned pieces are split off on their own, so that none of them is copied."""
        pieces: dict[str, tf.Tensor] = {}
        start = 0
        for run in filter(None, self._runs):
            sizes = list(run.values())
            pieces.update(zip(run, tf.split(tf.slice(vector, [start], [sum(sizes)]), sizes), strict=True))
            start += sum(sizes)
        return {
            name: pieces[name] if len(shape) == 1 else tf.reshape(pieces[name], shape)
            for name, shape in self.shapes.items()
        }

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
