"""A small RPC layer over TensorFlow's own channel, by which the chief calls into a task's Python.

A `PyFunc` op names its Python function by a token, which means something only in the process that registered the
function. Every task registers one dispatcher before anything else, so its token is the same everywhere, and the chief
can place such an op on any task. A message is the raw bytes of its arrays followed by JSON; nothing is unpickled.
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
from tfdist.tensorflow_internals import FIRST_PY_FUNC

_ERRORS = (UserError, DisconnectedError, TfdistError)
_ARRAY = "__array__"
_ALIGNMENT = 16
_CHIEF = "/job:chief/task:0/device:CPU:0"
_MAX_BYTES = 2**31 - 2**20  # A protocol buffer holds under 2 GiB, and TensorFlow needs some of that for itself.
# TensorFlow surrounds the cause of an error with lines that begin like this.
_TRACE_LINES = ("Graph execution error", "Detected at node", "<stack traces", "File ", "{{function_node", "[[")


def call(message: tf.Tensor, vectors: Sequence[tf.Tensor] = (), results: int = 0, replies: int = 1) -> list[tf.Tensor]:
    """The op that reaches the dispatcher of the task it is placed on. Gives the replies, then `results` vectors."""
    types = [tf.uint8] * replies + [tf.float32] * results
    return tf.raw_ops.PyFunc(input=[message, *vectors], token=FIRST_PY_FUNC, Tout=types)


def call_unordered(inputs: Sequence[tf.Tensor], results: int) -> list[tf.Tensor]:
    """Like `call`, for bytes alone. A graph runs its `call`s in order, but each of these as soon as it has inputs."""
    return tf.raw_ops.PyFuncStateless(input=inputs, token=FIRST_PY_FUNC, Tout=[tf.uint8] * results)


def fetch(tensor: tf.Tensor) -> np.ndarray:
    """A tensor's value, from whichever task holds it.

    `numpy()` alone would have that task build a new op to send it, whose 3 kB TensorFlow caches for ever. An op on the
    chief gets its input through a function, which is built once.
    """
    with contextlib.suppress(ValueError):  # A failed op's result has no device, and `numpy()` raises the cause.
        if tensor.device.startswith(("/job:ps/", "/job:worker/")):
            tensor = to_chief(tensor)
    return tensor.numpy()


def to_chief(tensor: tf.Tensor) -> tf.Tensor:
    """A copy on the chief. The first call registers a function with every task, and waits for all of them."""
    with tf.device(_CHIEF):
        return tf.identity(tensor)


@contextlib.contextmanager
def reaching_tasks() -> Iterator[None]:
    """Reports a failed op inside the block as a lost task. Elsewhere, as in a hook, a failed op is a plain error."""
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
        raise TypeError(str(error)) from None  # With json's frames, `host` would not see that it is a bug.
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
    """Like `fulfil`, for a future that is running already."""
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
    """Returns the result that a reply carries, or raises its error."""
    content = decode(reply)
    if "error" in content:
        raise _ERRORS[content["kind"]](content["error"])
    return content["result"]
