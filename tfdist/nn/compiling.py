"""Turns functions that call a network into fast ones, in the way that suits the network and the device.

                               Learning                             Acting
    A GPU                      XLA                                  XLA
    A CPU, dense layers only   XLA                                  The kernels of `nn.cpu`, straight on arrays
    A CPU, with convolutions   A graph that calls those kernels     The same

XLA's CPU code is at its best on many small ops, and at its worst on convolutions. Acting avoids TensorFlow where it
can, because one call into it costs more than a small network does.
"""

import collections
import contextlib
import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.nn.calling import ArrayFunction, GraphPredictor, Predictor
from tfdist.nn.layout import Arrays
from tfdist.nn.network import Layer, Network, substituting

fused = tf.function(jit_compile=True, autograph=False)  # For the parts of a function that call no layer.


def on_gpu() -> bool:
    """Whether the caller's ops go to a GPU: one is visible, and no device scope says otherwise."""
    return "GPU" in tf.add(0.0, 0.0).device


class Compiler:
    """Compiles the functions of one network.

    Attributes:
        xla: Whether they run under XLA.
    """

    def __init__(self, network: Network, kernels: str, rng: np.random.Generator | None = None) -> None:
        """`kernels` is the flag: "auto" uses those of `nn.cpu` where they pay, and "tensorflow" never does.

        Any noise in the network, such as dropout, follows from `rng`.
        """
        if rng is not None:
            for layer in network.layers:
                layer.seed_noise(rng)
        self._gpu = gpu = on_gpu()
        self.xla = all(layer.compilable and (gpu or not layer.convolves) for layer in network.layers)
        self._layers = network.layers
        self._kernels: Mapping[Layer, Any] = {}
        if kernels == "auto" and not gpu and importlib.util.find_spec("tfdist.nn.cpu"):
            self._kernels = importlib.import_module("tfdist.nn.cpu").kernels_for(network)

    def function(self, function: Callable[..., Any]) -> Any:
        """A `tf.function` of `function`, which may take gradients through the network."""
        return fused(function) if self.xla else self.graph(function)

    def graph(self, function: Callable[..., Any], signature: Sequence[Any] | None = None) -> Any:
        """The same without XLA, which would compile anew for every size of batch."""
        return tf.function(function if self.xla else self._with_kernels(function), signature, autograph=False)

    def on_arrays(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` as a function of arrays whose shapes never change. See `ArrayFunction`."""
        return ArrayFunction(self.function(function) if self.xla else self._with_kernels(function), self._gpu)

    def predictor(self, function: Callable[..., Any], weights: Callable[[], Arrays], keep: bool = False) -> Predictor:
        """`function(params, *inputs)` from arrays to arrays, with a snapshot of what `weights` returns.

        With `keep`, it keeps the activations for `reusing`. Then `function` may call each layer only once.
        """
        if len(self._kernels) < len(self._layers):
            return GraphPredictor(self.function(function), weights, padded=self.xla)
        kept: dict[int, list[np.ndarray]] = collections.defaultdict(list)

        def keeping(index: int, *arguments: np.ndarray) -> np.ndarray:
            kept[index].append(self._kernels[self._layers[index]].on_arrays(*arguments))
            return kept[index][-1]

        substitutes = {layer: kernel.on_arrays for layer, kernel in self._kernels.items()}
        if keep and not self.xla:
            substitutes = {layer: functools.partial(keeping, index) for index, layer in enumerate(self._layers)}
        return Predictor(substituting(substitutes)(function), weights, kept)

    def reusing(self, activations: Mapping[int, tf.Tensor]) -> contextlib.AbstractContextManager[None]:
        """Spares the pass inside the block its forward arithmetic. Its gradients are the same.

        Args:
            activations: From a predictor that had the same weights, and the same inputs in the same order.
        """
        known = {self._layers[index]: tensor for index, tensor in activations.items()}
        substitutes = {layer: functools.partial(self._kernels[layer].in_graph, known=x) for layer, x in known.items()}
        return substituting(substitutes) if substitutes else contextlib.nullcontext()

    def _with_kernels(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return substituting({layer: kernel.in_graph for layer, kernel in self._kernels.items()})(function)
