"""Decides which arrays of an observation are images, and how their pixels are laid out."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from tfdist.envs.structure import Keys, leaves
from tfdist.errors import UserError

_SMALLEST_SIDE = 16  # A smaller grid of bytes usually holds symbols, which resizing would blur.
_SMALLEST_PLAIN_SIDE = 32  # A smaller grid of floats without channels is usually a table.
_SMALLEST_LENIENT_SIDE = 5
_PIXEL_RANGES = ((0, 1), (-1, 1), (0, 255), (0, 65535))


class ImageLayout(NamedTuple):
    """How an array holds its pixels.

    Attributes:
        frames: The length of a first axis that stacks frames, oldest first; 0 if there is no such axis.
        channels: The channels of each frame. Three are RGB, and any other number are that many grey planes.
        low: The value of black.
        high: The value of white.
    """

    frames: int
    channels: int
    channels_first: bool
    low: float = 0
    high: float = 255

    @property
    def depth(self) -> int:
        """The length of the last axis that `read` gives."""
        return max(self.frames, 1) * self.channels

    def read(self, array: Any) -> np.ndarray:
        """The image as [height, width, depth], from 0 to 255. Values that have to be scaled are not rounded."""
        image = np.asarray(array)
        image = np.dstack([self._frame(frame) for frame in image]) if self.frames else self._frame(image)
        if image.dtype == np.uint8 and (self.low, self.high) == (0, 255):
            return image
        if (self.low, self.high) != (0, 255):
            image = (image - self.low) * (255 / (self.high - self.low))
        if not -255 <= image.min() <= image.max() <= 2 * 255:  # Added noise may overshoot the range a little.
            raise UserError(
                f"the observation space says that pixels go from {self.low:g} to {self.high:g}, but the environment "
                f"gave {np.min(array):g} to {np.max(array):g}"
            )
        return image.clip(0, 255)

    def _frame(self, frame: np.ndarray) -> np.ndarray:
        return np.atleast_3d(frame.transpose(1, 2, 0) if self.channels_first else frame)[..., : self.channels]

    def __str__(self) -> str:
        kind = {1: "grey", 3: "RGB"}.get(self.channels, f"{self.channels}-plane")
        words = f"a stack of {self.frames} {kind} images" if self.frames else f"one {kind} image"
        if self.channels_first:
            words += " with channels first"
        return f"{words}, from {self.low:g} to {self.high:g}"


def find_images(env: gymnasium.Env, rule: str = "standard") -> dict[Keys, ImageLayout]:
    """Every part of the observations that the named rule takes for an image, in the order of their space."""
    if rule not in _RULES:
        raise UserError(f"the run's stored setting image_rule is {rule!r}, and must be one of {', '.join(_RULES)}")
    # Three stacked grey frames have the shape of one RGB image, so only `FrameStackObservation` can tell them apart.
    stack_size = env.get_wrapper_attr("stack_size") if env.has_wrapper_attr("stack_size") else 0
    boxes = {keys: space for keys, space in leaves(env.observation_space) if isinstance(space, Box)}
    found = {keys: layout for keys, box in boxes.items() if (layout := _RULES[rule](box, stack_size))}
    return _screen_or_first(found) if rule == "bounded_grid" else found


def _standard(box: Box, stack_size: int, *, lenient: bool = False) -> ImageLayout | None:
    """A doubtful array stays numbers, which loses nothing. A network that takes only images has to be `lenient`."""
    stacked = box.shape[:1] == (stack_size,) or len(box.shape) == 4
    frames, shape = (box.shape[0], box.shape[1:]) if stacked else (0, box.shape)
    if len(shape) not in (2, 3):
        return None
    channels_first = len(shape) == 3 and shape[0] < min(shape[1:])
    channels, *sides = shape if channels_first else (shape[2] if len(shape) == 3 else 1, *shape[:2])
    low, high = float(box.low.min()), float(box.high.max())
    like_pixels = (low, high) in _PIXEL_RANGES and box.low.max() == low and box.high.min() == high
    if lenient:
        is_image = (like_pixels or 0 <= low < high <= 255) and min(sides) >= _SMALLEST_LENIENT_SIDE
    elif box.dtype == np.uint8:
        is_image = low < high and min(sides) >= _SMALLEST_SIDE
    else:
        is_image = like_pixels and min(sides) >= (_SMALLEST_SIDE if len(shape) == 3 else _SMALLEST_PLAIN_SIDE)
    return ImageLayout(frames, channels, channels_first, low, high) if is_image else None


def _bounded_grid(box: Box, _: int) -> ImageLayout | None:
    """Takes any bounded grid, and scales it by its bounds."""
    return _grey_or_rgb(box, 20, float(box.low.min()), float(box.high.max())) if box.is_bounded() else None


def _screen_or_first(found: dict[Keys, ImageLayout]) -> dict[Keys, ImageLayout]:
    """The rule `bounded_grid` does not look into tuples, and does not prefer colour."""
    named = [keys for keys in found if all(isinstance(key, str) for key in keys)]
    return {keys: found[keys] for keys in sorted(named, key=lambda keys: keys[-1:] != ("screen",))[:1]}


def _grid_within_255(box: Box, _: int) -> ImageLayout | None:
    """Takes any grid within 0 to 255, and scales it only if it ends at 1."""
    if box.low.min() < 0 or box.high.max() > 255:
        return None
    return _grey_or_rgb(box, _SMALLEST_LENIENT_SIDE, 0, 1 if box.high.max() <= 1 else 255)


def _bytes_only(box: Box, _: int) -> ImageLayout | None:
    """Takes only bytes, and never scales them."""
    if box.dtype != np.uint8 or len(box.shape) not in (2, 3, 4):
        return None
    if len(box.shape) == 3 and box.shape[0] < min(box.shape[1:]):
        return ImageLayout(0, box.shape[0], True) if min(box.shape[1:]) >= _SMALLEST_SIDE else None
    frames, height, width, channels = box.shape if len(box.shape) == 4 else (0, *np.atleast_3d(box.low).shape)
    return ImageLayout(frames, channels, False) if min(height, width) >= _SMALLEST_SIDE else None


def _grey_or_rgb(box: Box, smallest_side: int, low: float, high: float) -> ImageLayout | None:
    """Takes one, three or four channels, and drops a fourth."""
    if len(box.shape) not in (2, 3):
        return None
    shape = np.atleast_3d(box.low).shape
    channels_first = shape[2] not in (1, 3, 4)
    channels, *sides = shape if channels_first else (shape[2], *shape[:2])
    if channels not in (1, 3, 4) or min(sides) < smallest_side:
        return None
    return ImageLayout(0, min(channels, 3), channels_first, low, high)


# A rule is given a space, and the size of the environment's frame stack or 0. New runs use the first two. The stored
# runs that name one of the others have weights that were trained on its images.
_RULES: dict[str, Callable[[Box, int], ImageLayout | None]] = {
    "standard": _standard,
    "lenient": functools.partial(_standard, lenient=True),
    "bounded_grid": _bounded_grid,
    "grid_within_255": _grid_within_255,
    "bytes_only": _bytes_only,
}
