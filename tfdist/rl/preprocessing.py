"""Preprocesses a batch of raw observations: arrays for `model.act`, or tensors for an export.

Arrays go through the very steps of `tfdist.envs.preprocessing` that training uses. For tensors this file has the
TensorFlow form of each step, in ops that LiteRT and ONNX have built in.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, assert_never

import numpy as np
import tensorflow as tf

from tfdist.envs.preprocessing import steps
from tfdist.envs.preprocessing.parts import Part
from tfdist.envs.preprocessing.steps import Preprocessing
from tfdist.nn import ops

_EMULATOR_GREY = np.array([0.2989, 0.5870, 0.1140], np.float32)  # ALE's weights of red, green and blue in grey.
# In float32 a whole luminance may come out just below its value, and be truncated to the level below. This is enough
# to prevent that, and less than the 0.0002 by which two luminances differ at the least.
_ROUNDING_ERROR = 5e-5


class NetworkInput(NamedTuple):
    """A preprocessed batch, as float32.

    Attributes:
        images: [N, height, width, channels], if any part is an image.
        numbers: [N, size] before the steps, if any part is not an image.
        next_state: The stack's state for the next call. The list is empty if there is none.
    """

    images: Any
    numbers: Any
    next_state: list[Any]


def preprocess(preprocessing: Preprocessing, raw: Sequence[Any], state: Any = None) -> NetworkInput:
    """Takes a batch for each part, and a state whose first `state_size` columns are the stack's."""
    pairs, frame_steps = list(zip(preprocessing.parts, raw, strict=True)), preprocessing.frame_steps
    images = [_through(frame_steps, _read_images(part, x)) for part, x in pairs if part.image]
    pieces = [piece for part, x in pairs if not part.image for piece in _read_numbers(part, x)]
    numbers = ops.concat(pieces, axis=1) if len(pieces) > 1 else next(iter(pieces), None)
    frames = ops.concat(images, axis=3) if images else _through(frame_steps, numbers)
    next_state: list[Any] = []
    if preprocessing.stack_length > 1:
        frames, *next_state = _stack(frames, state, preprocessing.stack_length)
    return NetworkInput(frames, numbers, next_state) if images else NetworkInput(None, frames, next_state)


def state_size(preprocessing: Preprocessing, stack_shape: Sequence[int]) -> int:
    """How many numbers the state holds, for a network whose input has that shape."""
    length = preprocessing.stack_length
    return 1 + math.prod(stack_shape) // length * (length - 1) if length > 1 else 0


def _through(frame_steps: Sequence[steps.FrameStep], x: Any) -> Any:
    for step in frame_steps:
        x = np.array([step(row) for row in x]) if isinstance(x, np.ndarray) else _apply(step, x)
    return ops.cast(x, np.float32)


def _apply(step: steps.FrameStep, x: tf.Tensor) -> tf.Tensor:
    match step:
        case steps.Grey():
            planes = [steps.luminance(x[..., first : first + 3]) for first in range(0, x.shape[3], 3)]
            return _apply(steps.TruncatePixels(), tf.stack(planes, axis=3) + _ROUNDING_ERROR)
        case steps.TruncatePixels():
            return tf.cast(tf.floor(x), tf.uint8)
        case steps.RoundPixels():
            return tf.cast(tf.round(x), tf.uint8)
        case steps.NewestRgb(channels):
            return tf.concat([x[..., -1:]] * 3, axis=3) if channels == 1 else x[..., -channels:][..., :3]
        case steps.Resize():
            resized = _resize(tf.cast(x, tf.float32), step)
            return _apply(steps.RoundPixels(), resized) if x.dtype == tf.uint8 else resized
        case steps.Flatten():
            return x[..., None]
        case steps.Scale(divisor):
            return x / divisor
    assert_never(step)


def _read_numbers(part: Part, x: Any) -> list[Any]:
    """The columns of the part, as Gymnasium flattens it."""
    x = ops.reshape(x, [-1, math.prod(part.shape)])
    one_hots = [ops.one_hot(ops.cast(x[:, i], np.int32) - first, n) for i, (first, n) in enumerate(part.choices)]
    return one_hots or [ops.cast(x, np.float32)]


def _read_images(part: Part, x: Any) -> Any:
    """`ImageLayout.read`. For an Atari screen, it does what `StandardFrames` does to a single frame."""
    layout = part.image
    assert layout is not None
    if part.screen:
        x = ops.cast(x, np.float32)
        grey = sum(x[..., i : i + 1] * w for i, w in enumerate(_EMULATOR_GREY)) if len(x.shape) == 4 else x[..., None]
        return _through([steps.RoundPixels(), steps.Resize(part.screen[0], part.screen[1], "area")], grey)
    if isinstance(x, np.ndarray):
        return np.array([layout.read(image) for image in x])
    x = tf.cast(x, tf.float32)
    frames = []
    for frame in tf.unstack(x, axis=1) if layout.frames else [x]:
        frame = tf.transpose(frame, [0, 2, 3, 1]) if layout.channels_first else frame
        frames.append(frame[..., None] if len(frame.shape) == 3 else frame[..., : layout.channels])
    return tf.clip_by_value((tf.concat(frames, axis=3) - layout.low) * (255 / (layout.high - layout.low)), 0, 255)


def _resize(images: tf.Tensor, resize: steps.Resize) -> tf.Tensor:
    """Resizes as OpenCV or Pillow does, whose filters TensorFlow does not have.

    Each of those filters is linear and treats the two axes separately, so it is a product with two matrices. Their
    entries are found by resizing images in which a single row, or a single column, is 1.
    """
    _, height, width, depth = images.shape
    if (height, width) == (resize.height, resize.width):
        return images
    one_row = (np.tile(row[:, None, None], (1, width, 1)) for row in np.eye(height, dtype=np.float32))
    one_column = (np.tile(row[None, :, None], (height, 1, 1)) for row in np.eye(width, dtype=np.float32))
    rows = np.stack([resize(image)[:, 0, 0] for image in one_row])
    columns = np.stack([resize(image)[0, :, 0] for image in one_column])
    x = tf.reshape(tf.transpose(images, [0, 3, 1, 2]), [-1, width]) @ columns
    x = tf.reshape(tf.transpose(tf.reshape(x, [-1, height, resize.width]), [0, 2, 1]), [-1, height]) @ rows
    return tf.transpose(tf.reshape(x, [-1, depth, resize.width, resize.height]), [0, 3, 2, 1])


def _stack(frames: Any, state: Any, length: int) -> tuple[Any, Any]:
    """The stack, and its next state: a 1 to say that the episode has begun, and then all frames but the oldest."""
    *shape, depth = frames.shape[1:]
    kept = math.prod(shape) * depth * (length - 1)
    begun, repeated = state[:, :1], ops.reshape(ops.concat([frames] * (length - 1), axis=-1), [-1, kept])
    earlier = ops.reshape(state[:, 1 : 1 + kept] + (1 - begun) * repeated, [-1, *shape, depth * (length - 1)])
    stack = ops.concat([earlier, frames], axis=-1)
    return stack, ops.concat([ops.zeros_like(begun) + 1, ops.reshape(stack[..., depth:], [-1, kept])], axis=1)
