"""Turns functions that call a network into fast ones, in the way that suits the network and the device.

|  | Learning | Acting |
| A GPU | XLA | XLA |
| A CPU, dense layers only | XLA | The kernels of `nn.cpu`, straight on arrays |
| A CPU, with convolutions | A graph that calls those kernels | The same |

XLA's CPU code is at its best on many small ops, and at its worst on convolutions. Acting avoids TensorFlow where it
can, because one call into it costs more than a small network does.
"""

import functools
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.nn.layers import Conv2D
from tfdist.nn.layout import Arrays, Layout
from tfdist.nn.network import Layer, Network, substituting

fused = tf.function(jit_compile=True, autograph=False)  # For the parts of a function that call no layer.


class Compiler:
    """Compiles the functions of one network.

    Attributes:
        xla: Whether they run under XLA.
    """

    def __init__(self, network: Network, kernels: str) -> None:
        """`kernels` is the flag: "auto" uses those of `nn.cpu` where they pay, and "tensorflow" never does."""
        gpu = bool(tf.config.get_visible_devices("GPU"))
        self.xla = gpu or not any(isinstance(layer, Conv2D) for layer in network.layers)
        self._kernels: Mapping[Layer, Any] = {}
        if kernels == "auto" and not gpu and importlib.util.find_spec("tfdist.nn.cpu"):
            self._kernels = importlib.import_module("tfdist.nn.cpu").kernels_for(network)
        self._acts_on_arrays = len(self._kernels) == len(network.layers)

    def function(self, function: Callable[..., Any]) -> Any:
        """A `tf.function` of `function`, which may take gradients through the network."""
        substitutes = {} if self.xla else {layer: kernel.in_graph for layer, kernel in self._kernels.items()}
        return tf.function(substituting(substitutes)(function), jit_compile=self.xla, autograph=False)

    def predictor(self, function: Callable[..., Any], weights: Callable[[], Arrays]) -> "Predictor":
        """`function(params, *inputs)` from arrays to arrays, with a snapshot of what `weights` returns."""
        if self._acts_on_arrays:
            substitutes = {layer: kernel.on_arrays for layer, kernel in self._kernels.items()}
            return Predictor(substituting(substitutes)(function), weights)
        return _GraphPredictor(self.function(function), weights, padded=self.xla)


class Predictor:
    """A network's outputs for a batch of inputs, at the weights of the last `refresh`."""

    def __init__(self, function: Callable[..., Any], weights: Callable[[], Arrays]) -> None:
        self._function = function
        self._weights = weights
        self.refresh()

    def refresh(self) -> None:
        """Takes a new snapshot of the weights."""
        self._params: Any = self._weights()

    @np.errstate(all="ignore")  # Reporting a NaN is the trainer's job.
    def __call__(self, *inputs: np.ndarray) -> Any:
        outputs = self._function(self._params, *inputs)
        return tuple(map(np.asarray, outputs)) if isinstance(outputs, tuple) else np.asarray(outputs)


class _GraphPredictor(Predictor):
    def __init__(self, function: Any, weights: Callable[[], Arrays], padded: bool) -> None:
        self._traced = functools.cache(lambda *specs: function.get_concrete_function(self._params, *specs))
        self._padded = padded
        super().__init__(function, weights)

    def refresh(self) -> None:
        self._params = {name: tf.constant(array) for name, array in self._weights().items()}

    def __call__(self, *inputs: np.ndarray) -> Any:
        rows = len(inputs[0])
        if self._padded:  # To a power of two, since XLA compiles anew for every size.
            inputs = tuple(np.resize(x, (2 ** (rows - 1).bit_length(), *x.shape[1:])) for x in inputs)
        function = self._traced(*(tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in inputs))
        outputs = function(self._params, *map(tf.constant, inputs))
        return tf.nest.map_structure(lambda output: output.numpy()[:rows], outputs)


def for_numpy(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """Compiles `function` under XLA for nests of NumPy arrays like `example`. Its results are float32 arrays.

    Handing TensorFlow a tensor costs more than a small function does, so each direction crosses as one float32 vector.
    Integers must be small enough to survive that.
    """
    inputs = {str(i): np.asarray(leaf) for i, leaf in enumerate(tf.nest.flatten(example)) if leaf is not None}
    arguments = Layout(inputs)
    traced: list[tuple[Any, Layout]] = []

    def packed(vector: tf.Tensor) -> tf.Tensor:
        leaves = {key: tf.cast(tensor, inputs[key].dtype) for key, tensor in arguments.unpack(vector).items()}
        flat = [leaves.get(str(i)) for i in range(len(tf.nest.flatten(example)))]
        nest = function(*tf.nest.pack_sequence_as(example, flat))
        tensors = {str(i): leaf for i, leaf in enumerate(tf.nest.flatten(nest))}
        layout = Layout({key: np.empty(tensor.shape) for key, tensor in tensors.items()})
        traced.append((tf.nest.map_structure(lambda _: 0, nest), layout))
        return layout.pack(tensors)

    compiled = tf.function(packed, jit_compile=True, autograph=False).get_concrete_function(
        tf.TensorSpec([arguments.size])
    )
    structure, results = traced[0]

    def call(*nests: Any) -> Any:
        vector = arguments.pack_arrays({str(i): leaf for i, leaf in enumerate(tf.nest.flatten(nests))})
        arrays = results.unpack_arrays(compiled(tf.constant(vector)).numpy())
        return tf.nest.pack_sequence_as(structure, list(arrays.values()))

    return call
