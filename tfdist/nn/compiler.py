"""Turns functions that call a network into fast ones, in the way that suits the network and the device.

                               Learning                             Acting
    A GPU                      XLA                                  XLA
    A CPU, dense layers only   XLA                                  The kernels of `nn.cpu`, straight on arrays
    A CPU, with convolutions   A graph that calls those kernels     The same

XLA's CPU code is at its best on many small ops, and at its worst on convolutions. Acting avoids TensorFlow where it
can, because one call into it costs more than a small network does.
"""

import collections
import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.nn.layout import Arrays, aligned_empty
from tfdist.nn.network import Layer, Network, with_substitutes
from tfdist.nn.xla import Fused

Activations = dict[int, list[np.ndarray]]  # By the index of a layer, its output in each call.
Kernels = Mapping[Layer, Any]
_ONE_THREAD = "SINGLE_THREADED_EXECUTOR"


def on_gpu() -> bool:
    """Whether the caller's ops go to a GPU: one is visible, and no device scope says otherwise."""
    return "GPU" in tf.add(0.0, 0.0).device


class ArrayFunction:
    """Calls a graph on nests of arrays, and gives arrays back. A list of arrays arrives concatenated.

    Passing an argument to a `tf.function` copies it and takes 100 us. So the graph has no arguments, and fetches all
    the arrays in one op. On a CPU its ops then run on one thread, which keeps their data in one core's cache.
    """

    def __init__(self, function: Callable[..., Any], executor: str | None) -> None:
        self._function, self._executor = function, executor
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


class BatchFunction:
    """Calls a graph on batches of any size. It does without XLA, which would compile again for each.

    A worker with one core runs the ops on one thread, because more would take time from its neighbours' cores.
    """

    def __init__(self, function: Callable[..., Any], signature: Sequence[Any], executor: str | None) -> None:
        self._function = tf.function(function, signature, autograph=False)
        self._executor = executor if tf.config.threading.get_intra_op_parallelism_threads() == 1 else None

    def __call__(self, *arguments: Any, at_once: bool = False) -> Any:
        """With `at_once`, every op starts as soon as it has its inputs, on as many threads as that takes."""
        graph = self._graph
        with tf.experimental.function_executor_type(None if at_once else self._executor):
            return graph(*arguments)

    @functools.cached_property
    def _graph(self) -> Any:
        with tf.experimental.function_executor_type(self._executor):  # Only then do its loops suit both executors.
            return self._function.get_concrete_function()


def _map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Like `tf.nest.map_structure`, but a list is a leaf, and None stays. Dictionaries go in order of key."""
    if isinstance(nest, dict):
        return {key: _map_leaves(function, item) for key, item in sorted(nest.items())}
    if isinstance(nest, tuple):
        return getattr(nest, "_make", tuple)([_map_leaves(function, item) for item in nest])
    return None if nest is None else function(nest)


class Predictor:
    """A network's outputs for a batch of inputs, at the weights of its first call since `refresh`."""

    def __init__(
        self, function: Callable[..., Any], weights: Callable[[], Arrays], kept: Activations | None = None
    ) -> None:
        """If `kept` is given, `function` may store activations in it, and each call's first input is kept too."""
        self._function, self._weights = function, weights
        self._keeps, self._kept = kept is not None, {} if kept is None else kept
        self._inputs: list[np.ndarray] = []
        self._params: Any = None

    def refresh(self) -> None:
        """Lets go of the snapshot of the weights. An update that follows can then work in place."""
        self._params = None
        self._inputs = []
        self._kept.clear()

    def take_kept(self) -> tuple[list[np.ndarray], Activations]:
        """The inputs of the calls since `refresh`, and any activations that they gave. Then it refreshes."""
        if not self._inputs:
            raise ValueError("nothing has been kept: make the predictor with keep=True, and call it first")
        kept = self._inputs, dict(self._kept)
        self.refresh()
        return kept

    def __call__(self, *inputs: np.ndarray) -> Any:
        if self._keeps:
            self._inputs.append(inputs[0])
        return self._predict(inputs)

    @np.errstate(all="ignore")  # Reporting a NaN is the trainer's job.
    def _predict(self, inputs: Sequence[np.ndarray]) -> Any:
        self._params = self._params or self._weights()
        outputs = self._function(self._params, *inputs)
        return tuple(map(np.asarray, outputs)) if isinstance(outputs, tuple) else np.asarray(outputs)


class GraphPredictor(Predictor):
    """A predictor that calls a `tf.function`. With `padded`, every output must have a row for each input row."""

    def __init__(self, function: Any, weights: Callable[[], Arrays], padded: bool, keep: bool) -> None:
        self._traced = functools.cache(lambda *specs: function.get_concrete_function(self._params, *specs))
        self._padded = padded
        super().__init__(function, weights, {} if keep else None)

    def _predict(self, inputs: Sequence[np.ndarray]) -> Any:
        self._params = self._params or {name: tf.convert_to_tensor(x) for name, x in self._weights().items()}
        rows = len(inputs[0])
        if self._padded:  # XLA compiles again for every size, so the batch is padded to a power of two.
            inputs = tuple(np.resize(x, (2 ** (rows - 1).bit_length(), *x.shape[1:])) for x in inputs)
        function = self._traced(*(tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in inputs))
        outputs = function(self._params, *map(tf.constant, inputs))
        return tf.nest.map_structure(lambda output: output.numpy()[:rows], outputs)


class Compiler:
    """Compiles the functions of one network.

    Attributes:
        xla: Whether they run under XLA.
    """

    def __init__(self, network: Network, kernels: str = "auto", rng: np.random.Generator | None = None) -> None:
        """`kernels` is the flag: "auto" uses those of `nn.cpu` where they pay, and "tensorflow" never does.

        "bfloat16" is "auto", but learning may round the factors of its products. A predictor never does, so that a
        policy acts alike on every machine. Any noise in the network, such as dropout, follows from `rng`.
        """
        if rng is not None:
            for layer in network.layers:
                layer.seed_noise(rng)
        self._gpu = gpu = on_gpu()
        self.xla = all(layer.compilable and (gpu or not layer.convolves) for layer in network.layers)
        self._executor = None if gpu or any(layer.branches for layer in network.layers) else _ONE_THREAD
        self._network, self._layers, self._rounds = network, network.layers, kernels == "bfloat16"
        self._kernels: Kernels = {}
        if kernels != "tensorflow" and not gpu and importlib.util.find_spec("tfdist.nn.cpu"):
            self._cpu = importlib.import_module("tfdist.nn.cpu")
            self._kernels = self._cpu.kernels_for(network)

    def function(self, function: Callable[..., Any]) -> Any:
        """`function`, compiled. It may take gradients through the network."""
        return self._compiled(function, self._learning_kernels)

    def on_batches(self, function: Callable[..., Any], signature: Sequence[Any]) -> BatchFunction:
        """`function` as a function of tensors with any number of rows. See `BatchFunction`."""
        graph = function if self.xla else _calling(self._learning_kernels, function)
        return BatchFunction(graph, signature, self._executor)

    def on_arrays(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` as a function of arrays whose shapes never change. See `ArrayFunction`."""
        if self.xla:
            return ArrayFunction(Fused(function), None if self._gpu else _ONE_THREAD)
        return ArrayFunction(_calling(self._learning_kernels, function), self._executor)

    def predictor(self, function: Callable[..., Any], weights: Callable[[], Arrays], keep: bool = False) -> Predictor:
        """`function(params, *inputs)` from arrays to arrays, with a snapshot of what `weights` returns.

        With `keep`, it keeps its inputs and activations for a `Learner`. Then `function` may call each layer only once.
        """
        others = [layer for layer in self._layers if layer not in self._kernels]
        if others and (keep or not self._kernels or not all(layer.takes_arrays for layer in others)):
            # The lambda hides any parameters with defaults, which a traced function would require.
            compiled = self._compiled(lambda params, *inputs: function(params, *inputs), self._kernels)
            return GraphPredictor(compiled, weights, padded=self.xla, keep=keep)
        kept: Activations = collections.defaultdict(list)

        def keeping(index: int, *arguments: np.ndarray) -> np.ndarray:
            kept[index].append(self._kernels[self._layers[index]].on_arrays(*arguments))
            return kept[index][-1]

        substitutes = {layer: kernel.on_arrays for layer, kernel in self._kernels.items()}
        if keep and not self.xla:
            substitutes = {layer: functools.partial(keeping, index) for index, layer in enumerate(self._layers)}
        return Predictor(with_substitutes(substitutes, function), weights, kept if keep else None)

    def reusing(self, activations: Mapping[int, tf.Tensor], function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, but with layers returning these outputs instead of computing them. Gradients are unaffected.

        The activations must be from a predictor that had the same weights, and the same inputs in the same order.
        """
        known, kernels = {self._layers[index]: x for index, x in activations.items()}, self._learning_kernels
        substitutes = {layer: functools.partial(kernels[layer].in_graph, known=x) for layer, x in known.items()}
        return with_substitutes(substitutes, function) if substitutes else function

    def _compiled(self, function: Callable[..., Any], kernels: Kernels) -> Any:
        return Fused(function) if self.xla else tf.function(_calling(kernels, function), autograph=False)

    @functools.cached_property
    def _learning_kernels(self) -> Kernels:
        rounds = self._rounds and self._kernels and not self.xla
        return self._cpu.kernels_for(self._network, bfloat16=True) if rounds else self._kernels


def _calling(kernels: Kernels, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, but with those layers calling their kernels from the graph."""
    return with_substitutes({layer: kernel.in_graph for layer, kernel in kernels.items()}, function)
