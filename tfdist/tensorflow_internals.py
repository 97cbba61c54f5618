"""Everything that tfdist needs of TensorFlow and Keras that is not part of their public interface.

A new release may change any of it. `tests/test_tensorflow_internals.py` checks what each name here is used for, and
`setup.py` allows only the releases that have passed. Importing this module does not import TensorFlow.
"""

import contextlib
import importlib
import pkgutil
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tfdist.errors import TfdistError, UserError

# The token under which a process registers the first Python function that it wraps in an op.
FIRST_PY_FUNC = "pyfunc_0"
# A method of TensorFlow's gRPC server that takes an empty request and changes nothing.
GET_STATUS = "/tensorflow.WorkerService/GetStatus"
# The environment variable that lets that server listen on a port which another socket of the process has open.
REUSE_PORT = "TF_GRPC_REUSE_PORT"
# The class of the hook that `SyncReplicasOptimizer.make_session_run_hook` returns.
SYNC_REPLICAS_HOOK = "_SyncReplicasOptimizerHook"
# The attributes of an op that differ between two tracings of the same code, and do not change what it computes.
LABELS = ("_user_specified_name", "_gradient_op_type")

_CONTEXT = "tensorflow.python.eager.context"
_GRADIENTS = "tensorflow.python.framework.ops:_gradient_registry._registry"
_OWN_GRADIENTS = "tfdist_gradients"  # The collection of a graph that keeps its gradient functions alive.
_KERAS_STATE, _KERAS_GENERATOR = "keras.src.backend.common.global_state", "global_seed_generator"
_KERAS_IMPORT = "keras.src.optimizers"


def import_without_keras() -> None:
    """Imports TensorFlow but not Keras, which would take a quarter of the time. `tf.keras` then loads on first use."""
    # TensorFlow loads Keras by importing this module, and goes on if that fails. None makes the import fail.
    sys.modules.setdefault(_KERAS_IMPORT, None)  # type: ignore[arg-type]
    try:
        importlib.import_module("tensorflow")
    finally:
        if sys.modules[_KERAS_IMPORT] is None:
            del sys.modules[_KERAS_IMPORT]


def has_started() -> bool:
    """Whether TensorFlow has run an op in this process, which fixes its devices and threads.

    Every public way to ask would initialise CUDA, after which the process cannot fork.
    """
    context = _find(f"{_CONTEXT}:context_safe")()
    return context is not None and _attribute(context, "_context_handle") is not None


def register_first_py_func(function: Callable[..., object]) -> object:
    """Makes `function` the one that `FIRST_PY_FUNC` names in this process, for as long as the result is kept."""
    import tensorflow as tf

    with tf.Graph().as_default() as graph:  # A `tf.function` would fix the devices before the task knows its work.
        token = tf.numpy_function(function, [], tf.uint8).op.get_attr("token").decode()
    if not re.fullmatch(r"pyfunc_\d+", token):
        raise _unsupported(FIRST_PY_FUNC)
    if token != FIRST_PY_FUNC:
        raise TfdistError("a tf.numpy_function was traced before this task started; trace it in a Worker instead")
    return graph


def with_gradient(function: Callable[..., Any], *arguments: Any) -> Any:
    """`tf.custom_gradient(function)(*arguments)`, but a graph's gradient function lives only as long as the graph.

    TensorFlow would keep it in a global table for good, and with it the graph and all of its variables.
    """
    import tensorflow as tf

    results = tf.custom_gradient(function)(*arguments)
    if not tf.executing_eagerly():
        op = tf.nest.flatten(results)[0].op
        entry = _find(_GRADIENTS)[op.get_attr("_gradient_op_type").decode()]
        op.graph.add_to_collection(_OWN_GRADIENTS, entry["type"])
        entry["type"] = weakref.proxy(entry["type"])
    return results


def release_captures(function: Any) -> None:
    """Makes a concrete function let go of its variables. It can be called again after `set_external_captures`."""
    captures = _attribute(function.graph, "function_captures")
    captures.clear()
    _attribute(captures, "by_val_capture_tuples")  # This is a cached copy, which is renewed when it is read.
    function.set_external_captures([])
    function.set_variables([])
    function.graph.clear_collection(_OWN_GRADIENTS)  # It has a copy of that of the graph in which it was traced.


def replace_eager_servers(replacement: Callable[..., object]) -> None:
    """Calls `replacement` wherever a TensorFlow 2 strategy would start a server, which it does without `Server`."""
    context = _find(f"{_CONTEXT}:Context")
    for name in ("set_server_def", "enable_collective_ops"):
        _attribute(context, name)
        setattr(context, name, replacement)


def step_read_collection() -> str:
    """The collection of a graph in which TF1's own hooks look for the tensor that reads the global step."""
    return _find("tensorflow.python.training.training_util:GLOBAL_STEP_READ_KEY")


@contextlib.contextmanager
def restoring_generator() -> Iterator[None]:
    """Puts TensorFlow's global generator back after the block. Setting its seed again would repeat its numbers."""
    context = _find(f"{_CONTEXT}:context")()
    before = _attribute(context, "_seed"), getattr(context, "_rng", None)  # It has no `_rng` until it is seeded.
    try:
        yield
    finally:
        context._seed, context._rng = before


@contextlib.contextmanager
def as_keras_generator(generator: Any) -> Iterator[None]:
    """Inside the block, `keras.random` draws from that `SeedGenerator` wherever this thread gives it no seed."""
    before = _find(f"{_KERAS_STATE}:get_global_attribute")(_KERAS_GENERATOR)
    set_attribute = _find(f"{_KERAS_STATE}:set_global_attribute")
    set_attribute(_KERAS_GENERATOR, generator)
    try:
        yield
    finally:
        set_attribute(_KERAS_GENERATOR, before)


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise _unsupported(name) from error


def _attribute(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise _unsupported(f"{type(owner).__name__}.{name}")
    return getattr(owner, name)


def _unsupported(name: str) -> UserError:
    return UserError(
        f"unsupported TensorFlow: this installation lacks {name}, which tfdist needs. Run pip install . in the tfdist "
        "folder to get a release that it has been tested with."
    )
