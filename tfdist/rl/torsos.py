"""`--network`: the user's torso, for the trainers that take one."""

import math
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from tfdist.envs.preprocessing.parts import Part
from tfdist.envs.user_code.imports import find_callable
from tfdist.nn.layout import Arrays
from tfdist.nn.torso import Torso


def own_torso(scope: str, network: str, space: spaces.Box | spaces.Dict, seed: int, frozen_last: bool) -> Torso:
    """The layer that the flag's function makes for that space."""
    function = find_callable("network", network)
    if isinstance(space, spaces.Dict):
        inputs: Any = {name: tf.TensorSpec([None, *(box.shape or ())]) for name, box in space.items()}
    else:
        inputs = tf.TensorSpec([None, *space.shape])
    return Torso(scope, lambda: function(space), inputs, seed, f"--network={network}, given {space}", frozen_last)


def split(parts: Sequence[Part], images: tf.Tensor | None, numbers: tf.Tensor | None) -> Any:
    """A batch in the form of `torso_space`, from the parts' joined images and their flattened numbers."""
    pieces, channel, column = {}, 0, 0
    for part in parts:
        if images is not None and part.image:
            pieces[part.name] = tf.cast(images[..., channel : channel + part.image.depth], tf.float32)
            channel += part.image.depth
        elif numbers is not None:
            size = math.prod(part.read_shape)
            pieces[part.name] = tf.reshape(numbers[:, column : column + size], [-1, *part.read_shape])
            column += size
    return pieces.get("", pieces)


def integer_columns(parts: Sequence[Part]) -> np.ndarray:
    """Which flattened numbers are integers or one-hot. They may be ids, so they are not standardised for a torso."""
    numbers = [part for part in parts if not part.image]
    are_integers = [bool(part.dtype) and np.dtype(part.dtype).kind in "biu" for part in numbers]
    return np.repeat(are_integers, [math.prod(part.read_shape) for part in numbers])


def stored_size(arrays: Arrays, scopes: tuple[str, ...]) -> int:
    """How many weights a checkpoint holds in those scopes, for a torso that is not built. Slots are not counted."""
    return sum(
        x.size for name, x in arrays.items() if name.startswith(scopes) and posixpath.dirname(name) not in arrays
    )
