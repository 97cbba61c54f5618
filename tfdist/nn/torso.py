"""A user's own Keras model or `tf.Module`, as a layer.

Keras cannot train on parameter servers. But its `stateless_call` is a function of weights, and that is all that a
layer is. The model's own variables only say what the weights are, and how they start.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import math
import random
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.errors import UserError
from tfdist.nn.network import Layer, Weight

_ROWS = 3  # In the batch on which a model is tried.
_building = threading.Lock()  # Initialisers draw from the process's generators, and workers may be threads.


@dataclasses.dataclass
class SideEffects:
    """What a training pass leaves besides its outputs.

    Attributes:
        updates: New values for weights that no gradient trains, such as batch normalisation's statistics.
        penalty: The sum of the layers' own losses, such as regularisers.
    """

    updates: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    penalty: Any = 0.0


class Torso(Layer):
    """From a batch of inputs, or a dictionary of them, to features [N, outputs].

    Weights are named by their place in the model, since Keras's own names count every layer that a process has made.
    """

    def __init__(self, name: str, build: Callable[[], Any], inputs: Any, seed: int, culprit: str) -> None:
        """Builds the model and tries it.

        Args:
            name: The start of the weights' checkpoint names.
            build: Makes the model.
            inputs: A `tf.TensorSpec`, or a dictionary of them, with a first axis of None.
            seed: Fixes the fresh weights.
            culprit: What messages blame.
        """
        self._build, self._inputs, self._seed = build, inputs, seed
        try:
            with _building:
                self._model = self._new_model()
            self._declare(name)
            self._examine()
        except Exception as error:  # The user's code may raise anything.
            cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            raise UserError(f"{culprit}: {cause}") from error

    def forward(self, inputs: Any, *weights: tf.Tensor, effects: SideEffects | None = None) -> tf.Tensor:
        """With `effects` the model is in training mode, and they are filled in."""
        model, by_name = self._model, dict(zip(self.weights, weights, strict=True))

        def value(variable: Any) -> tf.Tensor:
            if name := self._names.get(id(variable)):
                return tf.cast(by_name[name], variable.dtype)
            if effects is None:
                return tf.zeros(variable.shape, variable.dtype)
            return tf.cast(tf.random.uniform(variable.shape, maxval=2**31 - 1, dtype=tf.int32), variable.dtype)

        features, state, losses = model.stateless_call(
            [value(variable) for variable in model.trainable_variables],
            [value(variable) for variable in model.non_trainable_variables],
            inputs,
            training=effects is not None,
            return_losses=True,
        )
        if effects is not None:
            effects.penalty += sum(tf.cast(loss, tf.float32) for loss in losses)
            for variable, new in zip(model.non_trainable_variables, state, strict=True):
                if name := self._names.get(id(variable)):
                    effects.updates[name] = tf.cast(new, tf.float32)
        return tf.reshape(tf.cast(features, tf.float32), [-1, self.outputs])

    def _new_model(self) -> Any:
        if tf.keras.backend.backend() != "tensorflow":
            raise UserError(f"Keras is set to {tf.keras.backend.backend()}: set KERAS_BACKEND=tensorflow")
        made = self._build()
        if not (isinstance(made, tf.keras.Layer | tf.Module) and callable(made)):
            raise UserError(f"the function must return a Keras model or a callable tf.Module, and gave {made!r}")
        features = _call(made, self._zeros(), training=False)  # Many models make their variables at the first call.
        if not tf.is_tensor(features) or features.shape[:1] != [_ROWS]:
            got = list(features.shape) if tf.is_tensor(features) else f"a {type(features).__name__}"
            raise UserError(f"the model must give one tensor with a row for each observation, and gave {got}")
        self.outputs: int = math.prod(features.shape[1:])
        return _as_keras(made)

    def _zeros(self) -> Any:
        return tf.nest.map_structure(lambda spec: tf.zeros([_ROWS, *spec.shape[1:]]), self._inputs)

    def _declare(self, scope: str) -> None:
        """The seeds of dropout and the like are not among Keras's `weights`. Each pass draws its own."""
        self.weights, self._names = {}, {}
        for index, variable in enumerate(self._model.weights):
            name = self._names[id(variable)] = f"{scope}/{index}_{variable.name}"
            self.weights[name] = Weight(tuple(variable.shape), functools.partial(self._initial_value, index))
        self.untrained = {self._names[id(variable)] for variable in self._model.non_trainable_weights}

    def _examine(self) -> None:
        """Traces a training pass, to see how it should be compiled."""

        def training_pass(inputs: Any, weights: list[tf.Tensor]) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(weights)
                features = self.forward(inputs, *weights, effects=SideEffects())
            return features, tape.gradient(features, weights, unconnected_gradients="zero")

        zeros = self._zeros(), [tf.zeros(weight.shape) for weight in self.weights.values()]
        function = tf.function(training_pass, jit_compile=True, autograph=False)
        traced = function.get_concrete_function(*zeros)
        if traced.variables:
            raise UserError(f"the variable {traced.variables[0].name} is not the model's own: make it an attribute")
        graph = traced.graph.as_graph_def()
        nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
        self.convolves = any("Conv" in node.op for node in nodes)
        try:
            function.experimental_get_compiler_ir(*zeros)(stage="hlo")
        except (ValueError, tf.errors.OpError):
            self.compilable = False

    def _initial_value(self, index: int, *_: Any) -> np.ndarray:
        return self._initial_values[index]

    @functools.cached_property
    def _initial_values(self) -> list[np.ndarray]:
        with _building, _seeded(self._seed):
            return [variable.numpy() for variable in self._new_model().weights]


def _as_keras(model: Any) -> Any:
    """A Keras layer around either kind of model. In a `tf.Module`, Keras's variables stand in for TensorFlow's."""
    found = {id(item): item for item in _contents(model)}
    layers = {key: item for key, item in found.items() if isinstance(item, tf.keras.Layer)}
    stand_ins = {
        key: tf.keras.Variable(item.numpy(), trainable=item.trainable, name=re.sub(r".*/|:\d+$", "", item.name))
        for key, item in found.items()
        if isinstance(item, tf.Variable)
    }

    class Adapter(tf.keras.Layer):
        def __init__(self) -> None:
            super().__init__(autocast=False)
            self.parts = [*stand_ins.values(), *layers.values()]
            self.built = True

        def call(self, inputs: Any, training: bool = False) -> Any:
            # A new copy for each trace, since a method that is a `tf.function` would keep the last one's weights.
            return _call(copy.deepcopy(model, layers | stand_ins), inputs, training)

    return Adapter()


def _call(model: Any, inputs: Any, training: bool) -> Any:
    has_modes = isinstance(model, tf.keras.Layer) or "training" in inspect.signature(model.__call__).parameters
    return model(inputs, training=training) if has_modes else model(inputs)


def _contents(item: Any) -> Iterator[Any]:
    """Whatever a module holds, in its attributes and in those of the modules inside it."""
    seen, pending = set(), [item]
    while pending:
        item = pending.pop(0)
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, tf.Module):
            pending += tf.nest.flatten({name: x for name, x in vars(item).items() if not name.startswith("_self_")})
        else:
            yield item


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Inside the block, the process's generators follow from `seed`."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.callback(tf.random.set_seed, tf.compat.v1.get_seed(0)[0])
        random.seed(seed)
        np.random.seed(seed)
        tf.random.set_seed(seed)
        yield
