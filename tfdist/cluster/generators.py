"""The process-wide random generators, which a home-made environment may draw from."""

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf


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
