"""Calls into a task's Python, through TensorFlow's own channel.

`tf.numpy_function` only runs in the process that traced it, because the op holds a token for a Python function. A task
that traces one dispatcher before anything else owns the first token, so the chief can name it in a `PyFunc` op placed
on that task. A message is JSON followed by the raw bytes of its arrays; nothing is unpickled.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.errors import DisconnectedError, TfdistError, UserError

Dispatcher = Callable[..., list[np.ndarray]]

_TOKEN = "pyfunc_0"
_ERRORS = (UserError, DisconnectedError, TfdistError)
_ARRAY = "__array__"
_ALIGNMENT = 16
_MAX_BYTES = 2**31 - 2**20  # Protocol buffers end at 2 GiB, with what TensorFlow puts around a tensor.
# How the lines begin with which TensorFlow surrounds an error's cause.
_TRACE_LINES = ("Graph execution error", "Detected at node", "<stack traces", "File ", "{{function_node", "[[")


def listen(dispatcher: Dispatcher) -> object:
    """Makes `dispatcher(message, *vectors)` this process's receiver for as long as the result is kept."""
    with tf.Graph().as_default() as graph:  # A `tf.function` would fix this process's devices before it has its work.
        token = tf.numpy_function(dispatcher, [], tf.uint8).op.get_attr("token").decode()
    if token != _TOKEN:
        raise TfdistError("a tf.numpy_function was traced before this task started; trace it in a Worker instead")
    return graph


def call(message: tf.Tensor, vectors: Sequence[tf.Tensor] = (), results: int = 0) -> list[tf.Tensor]:
    """The op that reaches the dispatcher of the task it is placed on. Gives the reply, then `results` vectors."""
    return tf.raw_ops.PyFunc(input=[message, *vectors], token=_TOKEN, Tout=[tf.uint8] + [tf.float32] * results)


def call_unordered(inputs: Sequence[tf.Tensor], results: int) -> list[tf.Tensor]:
    """The same on bytes alone. It waits for its inputs only, where a graph runs one `call` after the other."""
    return tf.raw_ops.PyFuncStateless(input=inputs, token=_TOKEN, Tout=[tf.uint8] * results)


@contextlib.contextmanager
def reaching_tasks() -> Iterator[None]:
    """Marks a failure of the ops inside as a lost task, unlike that of an op in a system's or a hook's own code."""
    try:
        yield
    except tf.errors.OpError as error:
        lines = [line.strip() for line in error.message.splitlines() if re.search(r"\w", line)]
        cause = next((line for line in lines if not line.startswith(_TRACE_LINES)), "")
        if isinstance(error, tf.errors.ResourceExhaustedError):
            raise TfdistError(f"a task has run out of memory: {cause[:400]}") from None
        raise DisconnectedError(f"{type(error).__name__}: {cause[:200]}") from None


def require_fit(size: int, what: str) -> None:
    """Raises `UserError` if that many bytes cannot travel between tasks."""
    if size > _MAX_BYTES:
        raise UserError(f"{what} would be {size / 2**30:.1f} GiB, and a message between tasks holds less than 2 GiB")


def encode(value: Any) -> np.ndarray:
    """Packs dictionaries, lists, numbers, text and NumPy arrays as bytes. Tuples come back as lists."""
    chunks: list[np.ndarray] = []
    size = 0

    def add(data: np.ndarray) -> None:
        nonlocal size
        chunks.extend([data, np.zeros(-len(data) % _ALIGNMENT, np.uint8)])
        size += len(data) + len(chunks[-1])

    def describe(item: Any) -> Any:
        array = np.asarray(item)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"a {type(item).__name__} of {array.dtype} cannot be sent between tasks")
        if array.ndim == 0:
            return array.item()
        offset = size
        add(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return {_ARRAY: [array.dtype.str, array.shape, offset]}

    try:
        header = json.dumps(value, default=describe).encode()
    except TypeError as error:
        raise TypeError(str(error)) from None  # Without json's frames, which could pass for a simulator's.
    return np.concatenate([*chunks, np.frombuffer(header + len(header).to_bytes(8, "little"), np.uint8)])


def decode(message: np.ndarray) -> Any:
    """Inverts `encode`. The arrays are copies, since TensorFlow reuses a message's memory."""

    def restore(item: dict[str, Any]) -> Any:
        if _ARRAY not in item:
            return item
        dtype, shape, offset = item[_ARRAY]
        return np.frombuffer(message, dtype, int(np.prod(shape)), offset).reshape(shape).copy()

    length = int.from_bytes(message[-8:].tobytes(), "little")
    return json.loads(message[-8 - length : -8].tobytes(), object_hook=restore)


def fulfil(future: Future[Any], call: Callable[[], Any]) -> None:
    """Gives `future` the result of `call`, or its exception. A cancelled future is skipped."""
    if future.set_running_or_notify_cancel():
        settle(future, call)


def settle(future: Future[Any], call: Callable[[], Any]) -> None:
    """The same for a future that is running already."""
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)


def success(result: Any) -> np.ndarray:
    """The reply that carries a result."""
    return encode({"result": result})


def failure(error: TfdistError) -> np.ndarray:
    """The reply that carries an error. Raising it in the op would bury its text and cancel other units."""
    return encode({"error": str(error), "kind": next(i for i, kind in enumerate(_ERRORS) if isinstance(error, kind))})


def result_of(reply: np.ndarray) -> Any:
    """A reply's result; raises its error."""
    content = decode(reply)
    if "error" in content:
        raise _ERRORS[content["kind"]](content["error"])
    return content["result"]
