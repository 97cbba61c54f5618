"""The one decision of what is an image, and how its array is laid out."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tfdist.errors import UserError

_SMALLEST_SIDE = 16  # Smaller grids of bytes are symbols, which resizing would blur.
_SMALLEST_PLAIN_SIDE = 32  # With neither bytes nor channels to go by, a smaller grid is a table.
_SMALLEST_SIDE_AT_ALL = 5
_PIXEL_RANGES = ((0, 1), (-1, 1), (0, 255), (0, 65535))


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where an observation keeps its pixels.

    Attributes:
        frames: The length of a first axis that stacks frames, oldest first; 0 if there is no such axis.
        channels: Of each frame. Three are RGB; any other number are as many grey planes.
        low: The value of black.
        high: The value of white.
        keys: The way to the image through dictionaries and tuples.
    """

    frames: int
    channels: int
    channels_first: bool
    low: float = 0
    high: float = 255
    keys: tuple[Any, ...] = ()

    @property
    def depth(self) -> int:
        """The length of the last axis that `read` gives."""
        return max(self.frames, 1) * self.channels

    def read(self, observation: Any) -> np.ndarray:
        """[height, width, depth] from 0 to 255: bytes as they came, or floats that are not rounded."""
        for key in self.keys:
            observation = observation[key]
        image = np.asarray(observation)
        image = np.dstack([self._frame(frame) for frame in image]) if self.frames else self._frame(image)
        if image.dtype == np.uint8 and (self.low, self.high) == (0, 255):
            return image
        if (self.low, self.high) != (0, 255):
            image = (image - self.low) * (255 / (self.high - self.low))
        if not -255 <= image.min() <= image.max() <= 2 * 255:  # Noise may overshoot a little.
            raise UserError(
                f"the observation space says that pixels go from {self.low:g} to {self.high:g}, but the environment "
                f"gave {np.min(observation):g} to {np.max(observation):g}"
            )
        return image.clip(0, 255)

    def _frame(self, frame: np.ndarray) -> np.ndarray:
        return np.atleast_3d(frame.transpose(1, 2, 0) if self.channels_first else frame)[..., : self.channels]

    def __str__(self) -> str:
        kind = {1: "grey", 3: "RGB"}.get(self.channels, f"{self.channels}-plane")
        words = f"a stack of {self.frames} {kind} images" if self.frames else f"one {kind} image"
        if self.channels_first:
            words += " with channels first"
        if self.keys:
            words += f" under {'/'.join(map(str, self.keys))} (any other key is ignored)"
        return f"{words}, from {self.low:g} to {self.high:g}"


# From a space, and the size of the environment's frame stack or 0, to a layout if it is an image.
Rule = Callable[[spaces.Box, int], Layout | None]


def image_layout(box: spaces.Box, stack_size: int, *, lenient: bool = False) -> Layout | None:
    """The rule. Doubtful cases stay numbers, which lose nothing, unless a network without that choice is `lenient`."""
    stacked = box.shape[:1] == (stack_size,) or len(box.shape) == 4
    frames, shape = (box.shape[0], box.shape[1:]) if stacked else (0, box.shape)
    if len(shape) not in (2, 3):
        return None
    channels_first = len(shape) == 3 and shape[0] < min(shape[1:])
    channels, *sides = shape if channels_first else (shape[2] if len(shape) == 3 else 1, *shape[:2])
    low, high = float(box.low.min()), float(box.high.max())
    like_pixels = (low, high) in _PIXEL_RANGES and box.low.max() == low and box.high.min() == high
    if lenient:
        is_image = (like_pixels or 0 <= low < high <= 255) and min(sides) >= _SMALLEST_SIDE_AT_ALL
    elif box.dtype == np.uint8:
        is_image = low < high and min(sides) >= _SMALLEST_SIDE
    else:
        is_image = like_pixels and min(sides) >= (_SMALLEST_SIDE if len(shape) == 3 else _SMALLEST_PLAIN_SIDE)
    return Layout(frames, channels, channels_first, low, high) if is_image else None


def find_image(env: gymnasium.Env, rule: Rule = image_layout) -> Layout | None:
    """The image among the observations. Of several: `screen`, else the first in colour, else the first."""
    layouts = list(find_images(env, rule))
    return min(layouts, key=lambda layout: (layout.keys[-1:] != ("screen",), layout.channels != 3), default=None)


def find_images(env: gymnasium.Env, rule: Rule = image_layout) -> Iterator[Layout]:
    """Every image among the observations, in the order of their space."""
    # Only the wrapper can tell three grey frames from one RGB image.
    stack_size = env.get_wrapper_attr("stack_size") if env.has_wrapper_attr("stack_size") else 0
    for keys, space in leaves(env.observation_space):
        if isinstance(space, spaces.Box) and (layout := rule(space, stack_size)):
            yield dataclasses.replace(layout, keys=keys)


def leaves(space: spaces.Space, keys: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], spaces.Space]]:
    """The spaces inside dictionaries and tuples, each with the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, (*keys, key))
    else:
        yield keys, space
