"""Where a process computes: on a GPU or on the CPU.

Two things decide it. A process that is tfdist's own shows TensorFlow one GPU or none, before its first op, so that it
holds no memory on the others. And the work runs under a device scope, which also holds in a program that has used
TensorFlow already.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

from tfdist.cluster.tensorflow_setup import CUDA_DRIVER, show_gpu
from tfdist.console import log
from tfdist.errors import UserError

Scope = Callable[[], contextlib.AbstractContextManager[object]]

# Below this, a step is so little arithmetic that the calls into a GPU cost more than it saves.
_LEAST_PARAMETERS = 500_000
_CUDA_NO_DEVICE = 100


def claim(request: str, parameters: int, rank: int) -> None:
    """Shows TensorFlow the GPU that `choose` will pick, or none, if it is not too late for that."""
    show_gpu(rank if _wants_gpu(request, parameters) else None)


def choose(request: str, parameters: int, rank: int, name: str) -> Scope:
    """Says where `name` computes, and returns what puts ops there.

    Args:
        request: The flag `--device`.
        parameters: The size of the network.
        rank: The worker's place among those of its host. They take the GPUs in turn.
        name: Who computes.

    Raises:
        UserError: A GPU was asked for, and none works.
    """
    request, visible = str(request).lower(), tf.config.get_visible_devices("GPU")
    device, words, fault = "CPU:0", "the CPU", None
    if request == "cpu":
        pass
    elif not (present := tf.config.list_physical_devices("GPU")):
        fault = _why_no_gpu()
    elif not _wants_gpu(request, parameters):
        words += f", since the network is small ({parameters:,} parameters); --device=gpu overrides that"
    elif not visible:
        fault = "this program has hidden its GPUs from TensorFlow"
    elif not (fault := _why_xla_fails(gpu := f"GPU:{rank % len(visible)}")):
        physical = visible[rank % len(visible)]
        model = tf.config.experimental.get_device_details(physical).get("device_name", "unknown model")
        device, words = gpu, f"GPU {present.index(physical)} ({model})"
    if request == "gpu" and device == "CPU:0":
        raise UserError(f"--device=gpu, but {fault or 'no NVIDIA GPU is visible (see nvidia-smi)'}")
    if fault and rank == 0:
        log.warning(fault)
    log.info(f"{name} computes on {words}.")
    return functools.partial(tf.device, device) if visible else contextlib.nullcontext


def _wants_gpu(request: str, parameters: int) -> bool:
    return {"cpu": False, "gpu": True}.get(str(request).lower(), parameters >= _LEAST_PARAMETERS)


def _why_no_gpu() -> str | None:
    """Why TensorFlow lists no GPU although the driver has one. None if the machine has none."""
    try:
        driver, count = ctypes.CDLL(CUDA_DRIVER), ctypes.c_int()
    except OSError:
        return None
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        fault = f"a GPU is present, but its driver fails with CUDA error {status}. See nvidia-smi."
        return fault if status != _CUDA_NO_DEVICE and Path("/dev/nvidiactl").exists() else None
    if not count.value:
        return None
    return (
        "a GPU is present, but TensorFlow cannot use it. It needs CUDA's libraries, which tfdist's gpu extra brings: "
        "pip install '.[gpu]'. TF_CPP_MIN_LOG_LEVEL=0 shows TensorFlow's own reasons."
    )


def _why_xla_fails(device: str) -> str | None:
    """Tries what training needs beyond the driver: cuDNN, XLA's assembler, and libdevice for the logarithm."""
    function = tf.function(lambda x: tf.math.log(tf.nn.conv2d(x, x, 1, "SAME")), jit_compile=True, autograph=False)
    try:
        with tf.device(device):
            function(tf.ones([2, 2, 2, 2])).numpy()
    except tf.errors.OpError as error:
        cause = " ".join(error.message.split())[-400:]
        return f"a GPU is present, but XLA cannot run on it: {cause} Is it free, and is tfdist's gpu extra installed?"
    return None
