"""What a layer and a network are.

Neither holds any values. A layer knows its weights' names, shapes and initialisers, and is called with a mapping from
those names to tensors. So one declaration serves a worker's copy of the weights, a checkpoint and an export.
"""

import abc
import contextvars
import math
import types
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfdist import limits
from tfdist.nn.init import Initializer, Shape
from tfdist.nn.layout import Constraints, Params

Substitutes = Mapping["Layer", Callable[..., Any]]
_substitutes: contextvars.ContextVar[Substitutes] = contextvars.ContextVar("substitutes")


class Weight(NamedTuple):
    """How one variable starts."""

    shape: Shape
    initializer: Initializer


class Layer(abc.ABC):
    """A function of some inputs and of its own weights.

    Attributes:
        weights: By checkpoint name, in the order in which `forward` takes them.
        untrained: The names of those that no gradient trains.
        constraints: For some weights, a function that puts them back within their bounds after an update.
        convolves: Whether it has convolutions, on which XLA's CPU code is slow.
        compilable: Whether XLA can compile it at all.
        branches: Whether it has loops or conditions of a user's, which only TensorFlow's usual executor is sure to run.
        takes_arrays: Whether its `forward` works on NumPy arrays too, so that acting needs no kernel for it.
    """

    weights: dict[str, Weight]
    untrained: Set[str] = frozenset()
    constraints: Constraints = types.MappingProxyType({})
    convolves = False
    compilable = True
    branches = False
    takes_arrays = False

    @abc.abstractmethod
    def forward(self, *arguments: Any, **options: Any) -> Any:
        """The layer's definition, in TensorFlow. It takes the inputs, and then the weights."""

    def seed_noise(self, rng: np.random.Generator) -> None:  # noqa: B027 (most layers have none)
        """Makes the random numbers of later traces, such as dropout's, follow from `rng`."""

    def __call__(self, params: Params, *inputs: Any, **options: Any) -> Any:
        forward = _substitutes.get({}).get(self, self.forward)
        return forward(*inputs, *[params[name] for name in self.weights], **options)


L = TypeVar("L", bound=Layer)


class Network:
    """A subclass declares its layers with `add` when it is built, and calls them in its methods.

    Attributes:
        weights: Those of all layers, by checkpoint name. A subclass may add some that belong to no layer.
    """

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.weights: dict[str, Weight] = {}

    def add(self, layer: L) -> L:
        """Makes `layer` a part of the network. Fresh weights are drawn in the order of these calls."""
        self.layers.append(layer)
        self.weights.update(layer.weights)
        return layer

    @property
    def shapes(self) -> dict[str, Shape]:
        """The weights' shapes."""
        return {name: weight.shape for name, weight in self.weights.items()}

    @property
    def untrained(self) -> set[str]:
        """The names of the weights that belong in a group without an optimiser."""
        return {name for layer in self.layers for name in layer.untrained}

    @property
    def constraints(self) -> Constraints:
        """The constraints of all layers, for the group that trains them."""
        return {name: constraint for layer in self.layers for name, constraint in layer.constraints.items()}

    @property
    def size(self) -> int:
        """How many numbers the weights hold."""
        return sum(map(math.prod, self.shapes.values()))

    def blank_weights(self) -> dict[str, np.ndarray]:
        """Zeros in the weights' shapes, against which a checkpoint's arrays are checked."""
        limits.require_weights(self.size)
        return {name: np.zeros(shape, np.float32) for name, shape in self.shapes.items()}

    def initial_weights(self, seed: int | np.random.Generator) -> dict[str, np.ndarray]:
        """Draws fresh weights."""
        limits.require_network(self.size)
        rng = np.random.default_rng(seed)
        return {name: np.asarray(draw(rng, shape), np.float32) for name, (shape, draw) in self.weights.items()}


class Sequential(Network):
    """Layers that are called one after another, as `network(params, x)`."""

    def __init__(self, *layers: Layer) -> None:
        super().__init__()
        for layer in layers:
            self.add(layer)

    def __call__(self, params: Params, x: Any) -> Any:
        return chain(self.layers, params, x)


def chain(layers: Iterable[Layer], params: Params, x: Any) -> Any:
    """Passes x through one layer after another."""
    for layer in layers:
        x = layer(params, x)
    return x


def with_substitutes(substitutes: Substitutes, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, but with each of these layers calling its substitute in place of its `forward`."""

    def call(*arguments: Any) -> Any:
        token = _substitutes.set(substitutes)
        try:
            return function(*arguments)
        finally:
            _substitutes.reset(token)

    return call
