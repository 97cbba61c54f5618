"""A user's own Keras model or `tf.Module`, as a layer.

Keras cannot train on parameter servers. But its `stateless_call` takes the variables' values as arguments, and so the
model's own variables only say what the weights are, and how they start.
"""

import copy
import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.errors import UserError
from tfdist.nn import seeding
from tfdist.nn.network import Layer, Weight
from tfdist.tensorflow_internals import as_keras_generator

_ROWS = 3  # The size of the batch on which a new model is tried.
_LARGEST_SEED = 2**31 - 1


class Pass(NamedTuple):
    """What a call of the model gives: its output, every weight's value afterwards, and the sum of its own losses."""

    output: tf.Tensor
    weights: list[tf.Tensor]
    penalty: tf.Tensor


class StatelessModel:
    """A model that has been built, as a function of its variables.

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
                return _call(copy.deepcopy(model, layers | stand_ins), inputs, training)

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


def _call(model: Any, inputs: Any, training: bool) -> Any:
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


@dataclasses.dataclass
class SideEffects:
    """What a training pass leaves besides its outputs.

    Attributes:
        updates: New values for weights that no gradient trains, such as batch normalisation's statistics.
        penalty: The sum of the layers' own losses, such as regularisers.
        seeds: The seeds of its noise. Another pass that is given them drops the same units.
    """

    updates: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    penalty: Any = 0.0
    seeds: tf.Tensor | None = None


class Torso(Layer):
    """From a batch of inputs, or a dictionary of them, to features [N, outputs].

    Weights are named by their place in the model, since Keras's own names count every layer that a process has made.

    Attributes:
        mixes_rows: Whether a training pass depends on its whole batch, as with batch normalisation.
        is_repeatable: Whether a training pass gives the features that acting gave.
    """

    def __init__(
        self, name: str, build: Callable[[], Any], inputs: Any, seed: int, culprit: str, frozen_last: bool = False
    ) -> None:
        """Builds the model and tries it.

        Args:
            name: The start of the weights' checkpoint names.
            build: Makes the model.
            inputs: A `tf.TensorSpec`, or a dictionary of them, with a first axis of None.
            seed: Fixes the fresh weights, and any constant that the model draws, which all workers must agree on.
            culprit: The words with which an error message begins, to say where the model came from.
            frozen_last: Number the weights in Keras's order, as some checkpoints do.
        """
        self._inputs = inputs
        self._noise: tf.random.Generator | None = None
        self._op_seed: int | None = None
        try:
            with seeding.seeded(seed):
                self._model = self._new_model(build, seed, frozen_last)
                self._declare(name)
                self._examine_graphs()
                self._examine_outputs()
        except Exception as error:  # The user's code may raise anything.
            cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            raise UserError(f"{culprit}: {cause}") from error

    def seed_noise(self, rng: np.random.Generator) -> None:
        if any(self._draws.values()):
            self._op_seed = int(rng.integers(_LARGEST_SEED))
            self._noise = tf.random.Generator.from_seed(self._op_seed, alg="philox")

    def forward(self, inputs: Any, *weights: tf.Tensor, effects: SideEffects | None = None) -> tf.Tensor:
        """With `effects` the model is in training mode, and they are filled in."""
        training = effects is not None
        seeds = effects.seeds if effects and effects.seeds is not None else self._new_seeds(training)
        run = self._with_op_seed if self._has_op_state and tf.inside_function() else self._model
        result = run(inputs, weights, tf.unstack(seeds), training)
        if effects is not None:
            effects.seeds = seeds
            effects.penalty += result.penalty
            after = dict(zip(self.weights, result.weights, strict=True))
            effects.updates |= {name: value for name, value in after.items() if name in self.untrained}
        return tf.reshape(result.output, [-1, self.outputs])

    def _new_seeds(self, training: bool) -> tf.Tensor:
        shape = [len(self._model.seeds), 2]
        if not self._draws[training]:
            return tf.zeros(shape, tf.int32)
        return (self._noise or tf.random).uniform(shape, minval=0, maxval=_LARGEST_SEED, dtype=tf.int32)

    def _with_op_seed(self, inputs: Any, weights: Any, seeds: Sequence[tf.Tensor], training: bool) -> Pass:
        """Runs a model with ops such as `tf.nn.dropout`, which keep their own state and are seeded by their graph.

        Each pass gets a new graph with the same seed. So two passes that always run together, such as PPO's for the old
        and the new policy, draw the same numbers.
        """

        def seeded_pass(inputs: Any, weights: Any, seeds: Sequence[tf.Tensor]) -> Pass:
            tf.compat.v1.set_random_seed(self._op_seed)
            return self._model(inputs, weights, seeds, training=training)

        return tf.function(seeded_pass, autograph=False)(inputs, weights, seeds)

    def _new_model(self, build: Callable[[], Any], seed: int, frozen_last: bool) -> StatelessModel:
        if tf.keras.backend.backend() != "tensorflow":
            raise UserError(f"Keras is set to {tf.keras.backend.backend()}: set KERAS_BACKEND=tensorflow")
        with as_keras_generator(generator := tf.keras.random.SeedGenerator(seed % _LARGEST_SEED)):
            made = build()
            if not (isinstance(made, tf.keras.Layer | tf.Module) and callable(made)):
                raise UserError(f"the function must return a Keras model or a callable tf.Module, and gave {made!r}")
            features = _call(made, self._batch(), False)  # Many models make their variables at the first call.
        if not tf.is_tensor(features) or features.shape[:1] != [_ROWS]:
            got = list(features.shape) if tf.is_tensor(features) else f"a {type(features).__name__}"
            raise UserError(f"the model must give one tensor with a row for each observation, and gave {got}")
        self.outputs: int = math.prod(features.shape[1:])
        return StatelessModel(made, generator, frozen_last)

    def _batch(self, others: float = 0.0) -> Any:
        """A row of zeros, and then rows of that value."""

        def rows(spec: tf.TensorSpec) -> tf.Tensor:
            return tf.concat([tf.zeros([1, *spec.shape[1:]]), tf.fill([_ROWS - 1, *spec.shape[1:]], others)], axis=0)

        return tf.nest.map_structure(rows, self._inputs)

    def _declare(self, scope: str) -> None:
        variables = {f"{scope}/{index}_{variable.name}": variable for index, variable in enumerate(self._model.weights)}
        self.weights = {name: Weight(tuple(x.shape), lambda *_, x=x: x.numpy()) for name, x in variables.items()}
        self.untrained = {name for name, variable in variables.items() if not variable.trainable}
        constraints = {name: self._model.constraint(x) for name, x in variables.items() if x.trainable}
        self.constraints = {name: constraint for name, constraint in constraints.items() if constraint}

    def _try(self, inputs: Any, weights: list[tf.Tensor], training: bool) -> Pass:
        return self._model(inputs, weights, [tf.zeros([2], tf.int32)] * len(self._model.seeds), training)

    def _examine_graphs(self) -> None:
        """Traces both kinds of pass, to see whether they draw random numbers and how they should be compiled."""

        def with_gradients(inputs: Any, weights: list[tf.Tensor]) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(weights)
                features = self._try(inputs, weights, training=True).output
            return features, tape.gradient(features, weights, unconnected_gradients="zero")

        zeros = self._batch(), [tf.zeros(weight.shape) for weight in self.weights.values()]
        learning = tf.function(with_gradients, jit_compile=True, autograph=False)
        acting = tf.function(functools.partial(self._try, training=False), autograph=False)
        nodes = {
            True: _nodes(learning.get_concrete_function(*zeros)),
            False: _nodes(acting.get_concrete_function(*zeros)),
        }
        self._draws = {training: any(map(_is_random, found)) for training, found in nodes.items()}
        self._has_op_state = any("seed2" in node.attr for found in nodes.values() for node in found)
        self.convolves = any("Conv" in node.op for node in nodes[True])
        self.branches = any(re.fullmatch("(Stateless)?(While|If|Case)", node.op) for node in nodes[True])
        self.compilable = not self._has_op_state  # XLA ignores the seeds of such ops.
        try:
            learning.experimental_get_compiler_ir(*zeros)(stage="hlo")
        except (ValueError, tf.errors.OpError):
            self.compilable = False

    def _examine_outputs(self) -> None:
        """Sees whether training differs from acting, and whether the first row's features depend on the other rows."""
        weights = [tf.cast(variable.value, tf.float32) for variable in self._model.weights]
        alone, beside = (self._try(self._batch(others), weights, training=True) for others in (0.0, 1.0))
        acted = self._try(self._batch(1.0), weights, training=False)
        keeps_state = not all(map(_are_close, weights, beside.weights))
        self.mixes_rows = keeps_state or not (self._has_op_state or _are_close(alone.output[0], beside.output[0]))
        is_plain = not (self.mixes_rows or any(self._draws.values()))
        self.is_repeatable = is_plain and _are_close(acted.output, beside.output)


def _nodes(traced: Any) -> list[Any]:
    """All the ops of a traced function."""
    if traced.variables:
        raise UserError(f"the variable {traced.variables[0].name} is not the model's own: make it an attribute")
    graph = traced.graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def _is_random(node: Any) -> bool:
    return "seed2" in node.attr or any(word in node.op for word in ("Random", "Multinomial", "TruncatedNormal"))


def _are_close(first: tf.Tensor, second: tf.Tensor) -> bool:
    return np.allclose(first, second, equal_nan=True)
