"""Process-wide tuning, for the command and its children: logging, memory, thread pools and GPUs."""

import contextlib
import contextvars
import ctypes
import gc
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import threadpoolctl

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_M_ARENA_MAX = -8
# TensorFlow loads Keras by importing this, and does without if it cannot. `tensorflow.keras` then loads on first use.
_KERAS = "keras.src.optimizers"

# The folder in which the command was typed; None in a library call, whose process belongs to its caller.
command_folder: contextvars.ContextVar[Path | None] = contextvars.ContextVar("command_folder", default=None)


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """Tunes the process, and lets the training inside the block do so too."""
    quiet_tensorflow()
    token = command_folder.set(Path.cwd())
    try:
        yield
    finally:
        command_folder.reset(token)


def quiet_tensorflow() -> None:
    """Tunes the process and imports TensorFlow without its log noise, which TF_CPP_MIN_LOG_LEVEL=0 brings back."""
    quiet = os.environ.setdefault(_LOG_LEVEL, "3") != "0"
    if quiet:
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")  # Frames are small, and every core has a worker already.
    if sys.platform == "linux" and "MALLOC_ARENA_MAX" not in os.environ:
        # glibc gives each of TensorFlow's many threads a heap of its own, which adds a third to a task's memory.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    if "tensorflow" not in sys.modules:
        sys.modules.setdefault(_KERAS, None)  # type: ignore[arg-type]  # Keras takes a quarter of the time.
        gc.disable()  # The import makes no garbage to speak of, and a tenth of its time goes in looking for some.
        try:
            import tensorflow  # noqa: F401
        finally:
            gc.freeze()
            gc.enable()
            if sys.modules[_KERAS] is None:
                del sys.modules[_KERAS]
    if quiet:
        sys.modules["tensorflow"].get_logger().setLevel(logging.CRITICAL)


def has_started() -> bool:
    """Whether TensorFlow has run an op in this process, after which forking is unsafe."""
    import tensorflow as tf

    threads = tf.config.threading.get_inter_op_parallelism_threads()
    try:
        tf.config.threading.set_inter_op_parallelism_threads(threads + 1)
    except RuntimeError:
        return True
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    return False


def claim_devices(cores: int, gpu: int | None, callers: int = 1) -> None:
    """Sizes the thread pools, and takes one GPU (counted round the machine's) with growing memory, or none.

    `cores` serve one op, and `callers` threads call ops at once.
    A program that has already used TensorFlow keeps its own choices.
    """
    import tensorflow as tf

    if has_started():
        return
    tf.config.threading.set_intra_op_parallelism_threads(cores)
    tf.config.threading.set_inter_op_parallelism_threads(max(2, callers))
    gpus = tf.config.list_physical_devices("GPU")
    chosen = [gpus[gpu % len(gpus)]] if gpus and gpu is not None else []
    with contextlib.suppress(ValueError):  # The program has divided its GPU into logical devices.
        tf.config.set_visible_devices(chosen, "GPU")
        for device in chosen:
            tf.config.experimental.set_memory_growth(device, True)


def one_blas_thread() -> contextlib.AbstractContextManager[object]:
    """Every core has a worker already, and BLAS's own threads would spin against them. Undone if used in a `with`."""
    return threadpoolctl.threadpool_limits(1, "blas")
