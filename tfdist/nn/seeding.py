"""The global random generators, from which a user's model or environment may draw."""

import contextlib
import random
import sys
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfdist.tensorflow_internals import restoring_generator

_lock = threading.Lock()  # The generators belong to the process, and workers may be threads.


def seed(entropy: Sequence[int]) -> None:
    """Seeds the generators of Python, NumPy and, if it is loaded, PyTorch."""
    python_seed, numpy_seed, torch_seed, _ = _seeds(entropy)
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(torch_seed)


def seed_tensorflow(entropy: Sequence[int]) -> None:
    """Seeds TensorFlow's generator. That also resets its random kernels, so use it only in a process of tfdist's."""
    tf.random.set_seed(_seeds(entropy)[-1])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Puts the generators that `seed` covers back as they were, after the block."""
    torch = sys.modules.get("torch")
    with _restoring_python_and_numpy(), torch.random.fork_rng() if torch else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside the block, the generators of Python, NumPy and TensorFlow follow from `seed`. Then they are put back."""
    with _lock, _restoring_python_and_numpy(), restoring_generator():
        random.seed(seed)
        np.random.seed(seed)
        tf.random.set_seed(seed)
        yield


@contextlib.contextmanager
def _restoring_python_and_numpy() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        yield


def _seeds(entropy: Sequence[int]) -> list[int]:
    return np.random.SeedSequence(entropy, spawn_key=[2**31]).generate_state(4).tolist()
