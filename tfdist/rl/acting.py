"""From an environment's own observations to its actions, in TensorFlow ops only: `model.act`, and an export's `act`.

In training, wrappers prepare each observation in NumPy. The functions here do the same for a batch, in a graph.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
import tensorflow as tf

from tfdist.envs import masks
from tfdist.envs.parts import Part, part_of
from tfdist.envs.settings import EnvSettings
from tfdist.errors import UserError
from tfdist.nn.layout import Params
from tfdist.rl.policies import Categorical, Distribution, restrict

STATE, MASK, REWARD = "state", "action_mask", "reward"
_EMULATOR_GREY = (0.2989, 0.5870, 0.1140)  # The weights of red, green and blue in ALE's grey screen.


@dataclasses.dataclass(frozen=True)
class Acting:
    """A policy on raw observations.

    Attributes:
        policy: From the weights, a tensor for each part, the other inputs by name and `choose`, to the outputs: those
            of `choose(head)`, and `next_state` if there is a state.
        distribution: What the head means.
        parts: What it reads of an observation.
        state_size: The numbers that it carries from step to step. They are 0 at the start of an episode.
        masked: Whether it was trained with masks, so that an export takes one.
        takes_reward: Whether it reads the last reward.
        left_out: What training did to observations or actions that this cannot do, in words.
    """

    policy: Callable[[Params, list[tf.Tensor], Params, Callable[[tf.Tensor], Params]], Params]
    distribution: Distribution
    parts: Sequence[Part]
    state_size: int = 0
    masked: bool = False
    takes_reward: bool = False
    left_out: Sequence[str] = ()

    def __post_init__(self) -> None:
        if others := [part.name or "the observation" for part in self.parts if not part.dtype]:
            raise UserError(f"{others[0]} is not an array of numbers: flatten it with Gymnasium, and call predict")

    @functools.cached_property
    def names(self) -> list[str]:
        """The inputs that take the parts."""
        names = [re.sub(r"\W", "_", f"observation_{part.name}", flags=re.A).rstrip("_").lower() for part in self.parts]
        return [f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]

    def inputs(self) -> dict[str, tf.TensorSpec]:
        """What an export takes."""
        specs = {name: tf.TensorSpec([None, *x.shape], x.dtype) for name, x in zip(self.names, self.parts, strict=True)}
        if self.state_size:
            specs[STATE] = tf.TensorSpec([None, self.state_size])
        if self.masked and isinstance(self.distribution, Categorical):
            specs[MASK] = tf.TensorSpec([None, self.distribution.width], tf.int8)  # The type of Gymnasium's masks.
        if self.takes_reward:
            specs[REWARD] = tf.TensorSpec([None])
        return specs

    def function(self, params: Params, inputs: Params, greedy: bool = True) -> Params:
        """The outputs by name. `inputs` may have a mask even if `masked` is False."""

        def choose(head: tf.Tensor) -> Params:
            head = restrict(head, tf.cast(inputs[MASK], tf.float32) > 0) if MASK in inputs else head
            return {"action": self.distribution.serve(head if greedy else self.distribution.perturb(head))["actions"]}

        return self.policy(params, [inputs[name] for name in self.names], inputs, choose)

    def batch_of_one(self, observation: Any, state: Any, mask: Any, reward: float) -> dict[str, np.ndarray]:
        """The arguments of `model.act` as inputs, or an error that says what is wrong with them."""
        inputs = {name: _checked(observation, part) for name, part in zip(self.names, self.parts, strict=True)}
        if state is not None and not (isinstance(state, np.ndarray) and state.shape == (self.state_size,)):
            raise UserError("state must be None at the start of an episode, and then what the last call returned")
        if self.state_size:
            inputs[STATE] = np.zeros(self.state_size, np.float32) if state is None else state.astype(np.float32)
        if mask is not None:
            if not isinstance(self.distribution, Categorical):
                raise UserError("action_mask is for discrete actions, and this policy's are continuous")
            inputs[MASK] = masks.checked(mask, self.distribution.choices)
        if self.takes_reward:
            inputs[REWARD] = np.array(reward, np.float32)
        return {name: array[None] for name, array in inputs.items()}


def one_choice(count: int, first: int = 0) -> Categorical:
    """The distribution of a `Discrete` space."""
    return Categorical((), [(first, first + count - 1)])


def not_included(settings: EnvSettings, parts: Sequence[Part], action_repeat: int = 1) -> list[str]:
    """For `left_out`: what happens around a policy's steps, or in the user's own code."""
    missing = [f"--env_wrappers={','.join(settings.env_wrappers)}"] if settings.env_wrappers else []
    if parts[0].screen:
        missing.append("holding each action for the frame skip, and taking the maximum of its last two frames")
    if action_repeat > 1:
        missing.append(f"repeating each action for {action_repeat} steps")
    return missing


def numbers(parts: Sequence[Part], tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """The parts that are not images, as Gymnasium flattens them: [N, size]."""
    pieces = []
    for part, x in zip(parts, tensors, strict=True):
        if part.image:
            continue
        x = tf.reshape(x, [-1, math.prod(part.shape)])
        one_hots = [tf.one_hot(tf.cast(x[:, i], tf.int32) - first, n) for i, (first, n) in enumerate(part.choices)]
        pieces += one_hots or [tf.cast(x, tf.float32)]
    return tf.concat(pieces, axis=1)


def pixels(part: Part, x: tf.Tensor) -> tf.Tensor:
    """`Layout.read`: [N, height, width, depth], from 0 to 255."""
    layout = part.image
    assert layout is not None
    if part.screen:
        x = tf.cast(x, tf.float32)
        grey = tf.round(tf.reduce_sum(x * _EMULATOR_GREY, axis=3)) if len(part.shape) == 3 else x
        shrink = functools.partial(cv2.resize, dsize=part.screen[::-1], interpolation=cv2.INTER_AREA)
        return tf.round(resized(grey[..., None], shrink))
    frames = []
    for frame in tf.unstack(tf.cast(x, tf.float32), axis=1) if layout.frames else [tf.cast(x, tf.float32)]:
        frame = tf.transpose(frame, [0, 2, 3, 1]) if layout.channels_first else frame
        frames.append(frame[..., None] if len(frame.shape) == 3 else frame[..., : layout.channels])
    return tf.clip_by_value((tf.concat(frames, axis=3) - layout.low) * (255 / (layout.high - layout.low)), 0, 255)


def resized(images: tf.Tensor, resize: Callable[[np.ndarray], np.ndarray]) -> tf.Tensor:
    """What `resize` does to a plane of floats, for [N, height, width, depth].

    TensorFlow's filters differ from OpenCV's and Pillow's. But each of those is linear and treats the two axes apart,
    so it is a pair of matrices, and resizing images of a single row or column reveals them.
    """
    _, height, width, depth = images.shape
    if resize(np.zeros((height, width), np.float32)).shape == (height, width):
        return images
    rows = np.stack([resize(np.tile(row[:, None], width))[:, 0] for row in np.eye(height, dtype=np.float32)])
    columns = np.stack([resize(np.tile(row, (height, 1)))[0] for row in np.eye(width, dtype=np.float32)])
    x = tf.reshape(tf.transpose(images, [0, 3, 1, 2]), [-1, width]) @ columns
    x = tf.reshape(tf.transpose(tf.reshape(x, [-1, height, columns.shape[1]]), [0, 2, 1]), [-1, height]) @ rows
    return tf.transpose(tf.reshape(x, [-1, depth, columns.shape[1], rows.shape[1]]), [0, 3, 2, 1])


def stack_size(shape: Sequence[int], length: int) -> int:
    """The state that `stacked` needs for a stack of that shape."""
    return 1 + math.prod(shape) // length * (length - 1) if length > 1 else 0


def stacked(frames: tf.Tensor, state: tf.Tensor, length: int) -> tuple[tf.Tensor, tf.Tensor]:
    """`FrameStack`, and its next state: a 1, which says that the episode has begun, and then the newer frames."""
    *shape, depth = frames.shape[1:]
    kept = math.prod(shape) * depth * (length - 1)
    begun, repeated = state[:, :1], tf.reshape(tf.concat([frames] * (length - 1), axis=-1), [-1, kept])
    earlier = tf.reshape(state[:, 1 : 1 + kept] + (1 - begun) * repeated, [-1, *shape, depth * (length - 1)])
    stack = tf.concat([earlier, frames], axis=-1)
    return stack, tf.concat([tf.ones_like(begun), tf.reshape(stack[..., depth:], [-1, kept])], axis=1)


def _checked(observation: Any, part: Part) -> np.ndarray:
    where = "observation" + "".join(f"[{key!r}]" for key in part.keys)
    try:
        array = np.asarray(part_of(observation, part.keys))
    except (LookupError, TypeError, ValueError):
        raise UserError(f"{where} is missing, or is not an array") from None
    if array.shape != part.shape or array.dtype.kind not in "biuf":
        got = f"{array.dtype}{list(array.shape)}"
        raise UserError(f"{where} must be {part.dtype}{list(part.shape)}, as the environment gives it, not {got}")
    if not np.isfinite(array).all():
        raise UserError(f"{where} is NaN or infinite")
    converted = array.astype(part.dtype)
    if converted.dtype.kind != "f" and (converted != array).any():
        raise UserError(f"{where} must be {part.dtype}, as the environment gives it, and these values are not")
    for value, (first, count) in zip(converted.flat, part.choices, strict=False):
        if not first <= value < first + count:
            raise UserError(f"{where} has {value}, outside {first} to {first + count - 1}")
    return converted
