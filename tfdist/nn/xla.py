"""Functions that XLA compiles, each only once in a process.

TensorFlow keeps every program that XLA has compiled until the process ends, under the name of the traced function, and
each tracing has a new name. A second run in the process would therefore compile everything again, and leave another
10 MB behind. So a tracing that equals an earlier one calls that one instead, on its own variables.
"""

import copy
import functools
import hashlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tfdist.tensorflow_internals import LABELS, release_captures

_programs: dict[tuple[str, ...], Any] = {}
_calling = threading.Lock()  # The first call under a tape adds gradients to a graph that other threads may share.


class Fused:
    """Like `tf.function(function, jit_compile=True)`. A caller in a hurry keeps the concrete function.

    Only what `function` computes tells it from others, so a gradient of it must not pass through a custom one.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = tf.function(function, jit_compile=True, autograph=False)
        self._shared = functools.cache(_shared)

    def get_concrete_function(self, *arguments: Any) -> Any:
        """The program for tensors of these specs."""
        return self._shared(self._function.get_concrete_function(*arguments))

    def __call__(self, *arguments: Any) -> Any:
        program = self.get_concrete_function(*arguments)
        with _calling:
            return program(*arguments)


def _shared(traced: Any) -> Any:
    """The first concrete function that computed the same as `traced`, bound to the variables of `traced`."""
    library = {inner.signature.name: inner for inner in traced.graph.as_graph_def().library.function}
    outputs = tf.nest.map_structure(type, traced.structured_outputs)
    key = _fingerprint(traced.function_def, library), repr(traced.structured_input_signature), repr(outputs)
    variables = traced.captured_inputs
    release_captures(traced)  # Or the table would keep the first run's weights alive.
    program = copy.copy(_programs.setdefault(key, traced))
    program.set_external_captures(variables)
    return program


def _fingerprint(function: Any, library: Mapping[str, Any]) -> str:
    """A hash of a `FunctionDef` and those that it calls, without their names, which contain serial numbers."""
    signature = function.signature
    numbers = {each.name: number for number, each in enumerate([*signature.input_arg, *function.node_def])}

    def tensor(name: str) -> tuple[int, str]:
        node, _, output = name.partition(":")
        return numbers[node], output

    def attributes(by_name: Mapping[str, Any]) -> list[tuple[str, Any]]:
        return [(name, attribute(x)) for name, x in sorted(by_name.items()) if name not in LABELS]

    def attribute(value: Any) -> Any:
        called = [value.func] if value.HasField("func") else value.list.func
        inner = [(_fingerprint(library[each.name], library), attributes(each.attr)) for each in called]
        return inner or hashlib.sha256(value.SerializeToString(deterministic=True)).digest()

    def node(op: Any) -> tuple[Any, ...]:
        inputs = [tensor(name) for name in op.input if not name.startswith("^")]
        after = sorted(numbers[name[1:]] for name in op.input if name.startswith("^"))
        return op.op, op.device, inputs, after, attributes(op.attr)

    parts = (
        [(each.type, each.handle_data) for each in signature.input_arg],
        [(number, attributes(each.attr)) for number, each in sorted(function.arg_attr.items())],
        [node(op) for op in function.node_def],
        [tensor(function.ret[each.name]) for each in signature.output_arg],
        sorted(numbers[name] for name in function.control_ret.values()),
        attributes(function.attr),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()
