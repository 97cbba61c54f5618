"""Calling networks and graphs from NumPy code, at little cost for each call."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.nn.layout import Arrays, aligned_empty


class ArrayFunction:
    """Calls a graph on nests of arrays, and gives arrays back. A list of arrays arrives concatenated.

    Passing an argument to a `tf.function` copies it and takes 100 us. So the graph has no arguments, and fetches all
    the arrays in one op. On a CPU its ops then run in the caller's thread, which keeps their data in one core's cache.
    """

    def __init__(self, function: Callable[..., Any], gpu: bool) -> None:
        self._function = function
        self._executor = None if gpu else "SINGLE_THREADED_EXECUTOR"
        self._graph: Any = None
        self._arrays: list[np.ndarray] = []

    def __call__(self, *arguments: Any) -> Any:
        self._arrays.clear()
        places = _map_leaves(self._hand_over, arguments)
        with tf.experimental.function_executor_type(self._executor):
            if self._graph is None:
                self._graph = tf.function(lambda: self._trace(places), autograph=False).get_concrete_function()
            results = self._graph()
        self._arrays.clear()
        return _map_leaves(np.asarray, results)

    def _hand_over(self, leaf: Any) -> int:
        if isinstance(leaf, list):
            leaf = np.concatenate(leaf, out=aligned_empty(sum(map(len, leaf)), *leaf[0].shape[1:], dtype=leaf[0].dtype))
        self._arrays.append(np.asarray(leaf))
        return len(self._arrays) - 1

    def _trace(self, places: Any) -> Any:
        tensors = tf.numpy_function(lambda: self._arrays, [], [array.dtype for array in self._arrays])
        tensors = [
            tf.ensure_shape(x, array.shape) for x, array in zip(tf.nest.flatten(tensors), self._arrays, strict=True)
        ]
        return self._function(*_map_leaves(tensors.__getitem__, places))


def _map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Like `tf.nest.map_structure`, but a list is a leaf, and None stays."""
    if isinstance(nest, dict):
        return {key: _map_leaves(function, item) for key, item in nest.items()}
    if isinstance(nest, tuple):
        return getattr(nest, "_make", tuple)([_map_leaves(function, item) for item in nest])
    return None if nest is None else function(nest)


class Predictor:
    """A network's outputs for a batch of inputs, at the weights of its first call since `refresh`."""

    def __init__(
        self, function: Callable[..., Any], weights: Callable[[], Arrays], kept: dict[int, list[np.ndarray]]
    ) -> None:
        self._function = function
        self._weights = weights
        self._kept = kept
        self._params: Any = None

    def refresh(self) -> None:
        """Lets go of the snapshot of the weights. An update that follows can then work in place."""
        self._params = None
        self._kept.clear()

    def activations(self) -> dict[int, list[np.ndarray]]:
        """What has been kept of each layer's outputs since `refresh`, if anything."""
        return dict(self._kept)

    @np.errstate(all="ignore")  # Reporting a NaN is the trainer's job.
    def __call__(self, *inputs: np.ndarray) -> Any:
        self._params = self._params or self._weights()
        outputs = self._function(self._params, *inputs)
        return tuple(map(np.asarray, outputs)) if isinstance(outputs, tuple) else np.asarray(outputs)


class GraphPredictor(Predictor):
    """The same through a `tf.function`. With `padded`, every output must have a row for each row of the inputs."""

    def __init__(self, function: Any, weights: Callable[[], Arrays], padded: bool) -> None:
        self._traced = functools.cache(lambda *specs: function.get_concrete_function(self._params, *specs))
        self._padded = padded
        super().__init__(function, weights, {})

    def __call__(self, *inputs: np.ndarray) -> Any:
        self._params = self._params or {name: tf.constant(array) for name, array in self._weights().items()}
        rows = len(inputs[0])
        if self._padded:  # To a power of two, since XLA compiles anew for every size.
            inputs = tuple(np.resize(x, (2 ** (rows - 1).bit_length(), *x.shape[1:])) for x in inputs)
        function = self._traced(*(tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in inputs))
        outputs = function(self._params, *map(tf.constant, inputs))
        return tf.nest.map_structure(lambda output: output.numpy()[:rows], outputs)
