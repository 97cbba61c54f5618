"""The parts of an observation that a network reads: which of them are images, and how their pixels are laid out."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box

from tfdist.envs.structure import Keys, leaves
from tfdist.errors import UserError

NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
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


class Part(NamedTuple):
    """One array of an observation, as the environment gives it. Its fields are plain values, so that JSON can hold it.

    Attributes:
        dtype: It is empty for a space that is not one array of numbers, such as `Text`.
        choices: For a part that is read one-hot: the first value of each of its numbers, and how many values that has.
        layout: For an image: the fields of its `ImageLayout`.
        screen: For an Atari game's screen: the size of the `StandardFrames` that training reads in its place.
    """

    keys: Keys
    shape: tuple[int, ...]
    dtype: str
    choices: tuple[tuple[int, int], ...] = ()
    layout: tuple[Any, ...] = ()
    screen: tuple[int, ...] = ()

    @classmethod
    def of(cls, keys: Keys, space: spaces.Space, layout: ImageLayout | None = None) -> Self:
        """Describes a space that is neither a dictionary nor a tuple."""
        if not isinstance(space, NUMERIC):
            return cls(keys, (spaces.flatdim(space),), "")
        part = cls(keys, tuple(map(int, space.shape or ())), str(space.dtype), layout=tuple(layout or ()))
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
            pairs = zip(np.ravel(space.start).tolist(), np.ravel(counts).tolist(), strict=True)
            return part._replace(choices=tuple(pairs))
        return part

    @property
    def name(self) -> str:
        """Its keys as one word."""
        return "_".join(map(str, self.keys))

    @property
    def image(self) -> ImageLayout | None:
        """How it is laid out, if it is an image."""
        return ImageLayout(*self.layout) if self.layout else None

    @property
    def read_shape(self) -> tuple[int, ...]:
        """The shape of a part that is not an image, after any one-hot encoding."""
        return (sum(count for _, count in self.choices),) if self.choices else self.shape


def main_image(env: gymnasium.Env, rule: str = "standard") -> Part | None:
    """The one image to learn from: the one named `screen`, else the first in colour, else the first."""
    if not (found := find_images(env, rule)):
        return None
    keys = min(found, key=lambda keys: (keys[-1:] != ("screen",), found[keys].channels != 3))
    part = Part.of(keys, dict(leaves(env.observation_space))[keys], found[keys])
    # `StandardFrames` asks the emulator for its frames, but whoever calls `act` passes the game's own observation.
    screen_shape = env.get_wrapper_attr("screen_shape")
    return part._replace(shape=screen_shape, screen=part.shape) if screen_shape else part


def all_as_numbers(env: gymnasium.Env) -> list[Part]:
    """Every part of the observations, with none read as an image."""
    try:
        return [Part.of(keys, space) for keys, space in leaves(env.observation_space)]
    except (ValueError, NotImplementedError):
        raise UserError(
            f"{env.get_wrapper_attr('env_name')} observes {env.observation_space}, which has no fixed size. Make it an "
            "image or numbers with --env_wrappers."
        ) from None


def stored(parts: Iterable[Any]) -> list[Part]:
    """The parts that the setting `observation_parts` holds."""
    return [Part(*fields) for fields in parts]


def torso_space(parts: Sequence[Part], image_shape: tuple[int, ...]) -> spaces.Box | spaces.Dict:
    """The space of a user's torso's input: every part as float32, with images of that height and width."""
    boxes: dict[str, Any] = {}
    for part in parts:
        if part.image:
            boxes[part.name] = spaces.Box(0, 255, (*image_shape, part.image.depth))
        else:
            boxes[part.name] = spaces.Box(-np.inf, np.inf, part.read_shape)
    return boxes[""] if "" in boxes else spaces.Dict(list(boxes.items()))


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
