"""The TensorFlow form of each step of `tfdist.envs.preprocessing`, for `model.act` and for an export.

Every tensor has a first axis for the batch. Only ops that LiteRT and ONNX have built in are used.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, assert_never

import numpy as np
import tensorflow as tf

from tfdist.envs.preprocessing import steps
from tfdist.envs.preprocessing.parts import Part
from tfdist.envs.preprocessing.steps import Preprocessing

_EMULATOR_GREY = (0.2989, 0.5870, 0.1140)  # The weights of red, green and blue in ALE's grey screen.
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

    images: tf.Tensor | None
    numbers: tf.Tensor | None
    next_state: list[tf.Tensor]


def preprocess(preprocessing: Preprocessing, raw: Sequence[tf.Tensor], state: tf.Tensor | None = None) -> NetworkInput:
    """Takes a tensor for each part, and a state whose first `state_size` columns are the stack's."""

    def through_steps(x: tf.Tensor) -> tf.Tensor:
        for step in preprocessing.frame_steps:
            x = _apply(step, x)
        return tf.cast(x, tf.float32)

    pairs = list(zip(preprocessing.parts, raw, strict=True))
    images = [through_steps(_read_image(part, x)) for part, x in pairs if part.image]
    pieces = [piece for part, x in pairs if not part.image for piece in _read_numbers(part, x)]
    numbers = tf.concat(pieces, axis=1) if pieces else None
    frames = tf.concat(images, axis=3) if images else through_steps(numbers)
    next_state: list[tf.Tensor] = []
    if preprocessing.stack_length > 1:
        frames, *next_state = _stack(frames, state, preprocessing.stack_length)
    return NetworkInput(frames, numbers, next_state) if images else NetworkInput(None, frames, next_state)


def state_size(preprocessing: Preprocessing, stack_shape: Sequence[int]) -> int:
    """How many numbers the state holds, for a network whose input has that shape."""
    length = preprocessing.stack_length
    return 1 + math.prod(stack_shape) // length * (length - 1) if length > 1 else 0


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


def _read_numbers(part: Part, x: tf.Tensor) -> list[tf.Tensor]:
    """The columns of the part, as Gymnasium flattens it."""
    x = tf.reshape(x, [-1, math.prod(part.shape)])
    one_hots = [tf.one_hot(tf.cast(x[:, i], tf.int32) - first, n) for i, (first, n) in enumerate(part.choices)]
    return one_hots or [tf.cast(x, tf.float32)]


def _read_image(part: Part, x: tf.Tensor) -> tf.Tensor:
    """`ImageLayout.read`. For an Atari screen, it first does what `StandardFrames` does to a single frame."""
    layout, x = part.image, tf.cast(x, tf.float32)
    assert layout is not None
    if part.screen:
        grey = tf.round(tf.reduce_sum(x * _EMULATOR_GREY, axis=3)) if len(part.shape) == 3 else x
        return tf.round(_resize(grey[..., None], steps.Resize(part.screen[0], part.screen[1], "area")))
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


def _stack(frames: tf.Tensor, state: tf.Tensor, length: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The stack, and its next state: a 1 to say that the episode has begun, and then all frames but the oldest."""
    *shape, depth = frames.shape[1:]
    kept = math.prod(shape) * depth * (length - 1)
    begun, repeated = state[:, :1], tf.reshape(tf.concat([frames] * (length - 1), axis=-1), [-1, kept])
    earlier = tf.reshape(state[:, 1 : 1 + kept] + (1 - begun) * repeated, [-1, *shape, depth * (length - 1)])
    stack = tf.concat([earlier, frames], axis=-1)
    return stack, tf.concat([tf.ones_like(begun), tf.reshape(stack[..., depth:], [-1, kept])], axis=1)
