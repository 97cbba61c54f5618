"""Lends a user's model seeded generators, and leaves the caller's own as they were.

Neither TensorFlow nor Keras has a public way to put its global generator back, so this file uses their private names.
"""

import contextlib
import random
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

_lock = threading.Lock()  # The generators belong to the process, and workers may be threads.


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside the block, the global generators of Python, NumPy and TensorFlow follow from `seed`."""
    with _lock, contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        for name in ("_seed", "_rng"):  # Setting the caller's seed again would repeat the numbers that it has drawn.
            stack.callback(setattr, context.context(), name, getattr(context.context(), name, None))
        random.seed(seed)
        np.random.seed(seed)
        tf.random.set_seed(seed)
        yield


@contextlib.contextmanager
def as_keras_generator(generator: Any) -> Iterator[None]:
    """Inside the block, `keras.random` draws from that `SeedGenerator` wherever this thread gives it no seed."""
    from keras.src.backend.common import global_state

    before = global_state.get_global_attribute("global_seed_generator")
    global_state.set_global_attribute("global_seed_generator", generator)
    try:
        yield
    finally:
        global_state.set_global_attribute("global_seed_generator", before)


def seed(entropy: Sequence[int]) -> None:
    """Seeds Python's, NumPy's and, if it is loaded, PyTorch's."""
    python_seed, numpy_seed, torch_seed, _ = _seeds(entropy)
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(torch_seed)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Puts the states of those three back after the block."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.random.fork_rng())
        yield


def seed_tensorflow(entropy: Sequence[int]) -> None:
    """Seeds TensorFlow's, whose state cannot be read and put back. So this is for a process that is tfdist's own."""
    tf.random.set_seed(_seeds(entropy)[-1])


def _seeds(entropy: Sequence[int]) -> list[int]:
    return np.random.SeedSequence(entropy, spawn_key=[2**31]).generate_state(4).tolist()
