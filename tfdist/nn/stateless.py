"""A Keras model or a `tf.Module`, as a function of its variables.

Keras cannot train on parameter servers. But its `stateless_call` takes the variables' values as arguments, and so the
model's own variables only say what the weights are, and how they start.
"""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfdist.tensorflow_internals import as_keras_generator


class Pass(NamedTuple):
    """What a call of the model gives: its output, every weight's value afterwards, and the sum of its own losses."""

    output: tf.Tensor
    weights: list[tf.Tensor]
    penalty: tf.Tensor


class StatelessModel:
    """Wraps a model that has been built.

    Attributes:
        weights: Its Keras variables, in an order that does not depend on which of them are frozen.
        seeds: The variables from which dropout and the like draw. They are not among the weights.
    """

    def __init__(self, model: Any, generator: Any, frozen_last: bool = False) -> None:
        """Takes the `SeedGenerator` for unseeded draws. `frozen_last` keeps Keras's own order of the weights."""
        found = {id(item): item for item in _contents(model)}
        layers = {key: item for key, item in found.items() if isinstance(item, tf.keras.Layer)}
        originals = {key: item for key, item in found.items() if isinstance(item, tf.Variable)}
        # Only Keras's variables heed a stateless call, so they stand in for those of a `tf.Module`.
        stand_ins = {
            key: tf.keras.Variable(item.numpy(), trainable=item.trainable, name=re.sub(r".*/|:\d+$", "", item.name))
            for key, item in originals.items()
        }

        class Adapter(tf.keras.Layer):
            def __init__(self) -> None:
                super().__init__(autocast=False)
                self.parts = [*stand_ins.values(), *layers.values()]
                self.generator = generator
                self.built = True

            def call(self, inputs: Any, training: bool = False) -> Any:
                # Each trace gets a new copy, since a method that is a `tf.function` would keep the last one's weights.
                return call(copy.deepcopy(model, layers | stand_ins), inputs, training)

        self._layer, self._generator = Adapter(), generator
        self._constraints = {id(stand_ins[key]): item.constraint for key, item in originals.items()}
        declared = {id(variable): variable for variable in _as_declared(self._layer)}
        self.weights: list[Any] = self._layer.weights if frozen_last else list(declared.values())
        self.seeds: list[Any] = [x for x in self._layer.non_trainable_variables if id(x) not in declared]

    def constraint(self, weight: Any) -> Callable[[tf.Tensor], tf.Tensor] | None:
        """What Keras would apply to that weight after each update."""
        return self._constraints.get(id(weight)) or weight.constraint

    def __call__(self, inputs: Any, weights: Sequence[tf.Tensor], seeds: Sequence[tf.Tensor], training: bool) -> Pass:
        """Takes a value for each of `weights` and `seeds`."""
        layer, pairs = self._layer, zip([*self.weights, *self.seeds], [*weights, *seeds], strict=True)
        values = {id(variable): tf.cast(value, variable.dtype) for variable, value in pairs}
        with as_keras_generator(self._generator):
            output, state, losses = layer.stateless_call(
                [values[id(variable)] for variable in layer.trainable_variables],
                [values[id(variable)] for variable in layer.non_trainable_variables],
                inputs,
                training=training,
                return_losses=True,
            )
        values |= dict(zip(map(id, layer.non_trainable_variables), state, strict=True))
        return Pass(
            tf.cast(output, tf.float32),
            [tf.cast(values[id(variable)], tf.float32) for variable in self.weights],
            sum((tf.cast(loss, tf.float32) for loss in losses), tf.constant(0.0)),
        )


def call(model: Any, inputs: Any, training: bool) -> Any:
    """Calls either kind of model, on its own variables."""
    has_modes = isinstance(model, tf.keras.Layer) or "training" in inspect.signature(model.__call__).parameters
    return model(inputs, training=training) if has_modes else model(inputs)


def _as_declared(layer: Any) -> Iterator[Any]:
    """A layer's weights in the order of its attributes, and then those of the layers inside it.

    Keras's own order has each layer's frozen weights last, so that freezing one would move the others.
    """
    own = {id(variable) for variable in (*layer._trainable_variables, *layer._non_trainable_variables)}
    attributes = sorted(vars(layer).items(), key=lambda item: item[0].endswith("trainable_variables"))
    pending = [value for _, value in attributes]
    while pending:
        if id(item := pending.pop(0)) in own:
            yield item
        elif isinstance(item, list | tuple | dict):
            pending[:0] = item.values() if isinstance(item, dict) else item
    for inner in layer._layers:
        yield from _as_declared(inner)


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
