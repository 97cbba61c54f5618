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

CUDA_DRIVER = "libcuda.so.1"
THREADS_VARIABLE = "TF_NUM_INTEROP_THREADS"
_CUDA_NOT_INITIALIZED = 3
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
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Or the first process takes all of a GPU's memory.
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
    # TF32 keeps 10 bits of a product. Without it, a GPU gives the results of the CPU and of the originals.
    sys.modules["tensorflow"].config.experimental.enable_tensor_float_32_execution(False)
    if quiet:
        sys.modules["tensorflow"].get_logger().setLevel(logging.CRITICAL)


def has_started() -> bool:
    """Whether TensorFlow has run an op in this process, which fixes its devices and threads."""
    from tensorflow.python.eager import context

    # Every public way to ask initialises CUDA. Without this attribute, "yes" is the answer that is always safe.
    current = context.context_safe()
    return current is not None and getattr(current, "_context_handle", True) is not None


def can_fork() -> bool:
    """Neither TensorFlow's threads nor CUDA survive a fork, whichever library has initialised it."""
    if sys.platform != "linux" or has_started():
        return False
    try:
        count_devices = ctypes.CDLL(CUDA_DRIVER, os.RTLD_NOLOAD).cuDeviceGetCount
    except OSError:  # Nothing has loaded the driver.
        return True
    except AttributeError:
        return False
    return count_devices(ctypes.byref(ctypes.c_int())) == _CUDA_NOT_INITIALIZED


def claim_devices(cores: int, gpu: int | None, callers: int = 1) -> None:
    """Sizes the thread pools, where `cores` serve one op and `callers` threads call ops at once, and calls `show_gpu`.

    A program that has already used TensorFlow keeps its own choices.
    """
    import tensorflow as tf

    if not has_started():
        tf.config.threading.set_intra_op_parallelism_threads(cores)
        tf.config.threading.set_inter_op_parallelism_threads(max(2, callers))
        show_gpu(gpu)


def inter_op_threads() -> int:
    """How many ops can run at once; 0 for TensorFlow's default, which is the number of cores."""
    import tensorflow as tf

    return tf.config.threading.get_inter_op_parallelism_threads() or int(os.environ.get(THREADS_VARIABLE, 0))


def show_gpu(rank: int | None) -> None:
    """Lets TensorFlow see one GPU, counted round the machine's, or none. Until its first op, this can be changed."""
    import tensorflow as tf

    if not has_started():
        gpus = tf.config.list_physical_devices("GPU")
        tf.config.set_visible_devices([gpus[rank % len(gpus)]] if gpus and rank is not None else [], "GPU")


def one_blas_thread() -> contextlib.AbstractContextManager[object]:
    """Every core has a worker already, and BLAS's own threads would spin against them. Undone if used in a `with`."""
    return threadpoolctl.threadpool_limits(1, "blas")
