"""The steps of preprocessing, each with its NumPy form. An image is [height, width, channels], from 0 to 255."""

import dataclasses
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
from PIL import Image

from tfdist import json_values
from tfdist.envs.preprocessing import parts
from tfdist.envs.settings import EnvSettings
from tfdist.errors import UserError
from tfdist.limits import MAX_IMAGE_SIDE

_OPENCV_FILTERS = {"opencv": cv2.INTER_LINEAR, "area": cv2.INTER_AREA}
_MOST_CHANNELS = 4  # OpenCV's area filter takes no more in one call.


def luminance(rgb: Any) -> Any:
    """The brightness of [..., 3] pixels, in an array or a tensor."""
    return 0.2126 * rgb[..., 0] + 0.7152 * rgb[..., 1] + 0.0722 * rgb[..., 2]


@dataclasses.dataclass(frozen=True)
class Grey:
    """Turns each RGB frame into one plane of bytes. Trained weights depend on their being truncated from float64."""

    def __call__(self, image: np.ndarray) -> np.ndarray:
        if image.shape[2] == 1:  # `atari.GreyScreen` has already looked the same values up in its table.
            return image
        return luminance(image.reshape(*image.shape[:2], -1, 3)).astype(np.uint8)


@dataclasses.dataclass(frozen=True)
class TruncatePixels:
    """Makes bytes of the pixels by dropping their fractions."""

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return image.astype(np.uint8, copy=False)


@dataclasses.dataclass(frozen=True)
class RoundPixels:
    """Makes bytes of the pixels by rounding them."""

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return image if image.dtype == np.uint8 else image.round().astype(np.uint8)


@dataclasses.dataclass(frozen=True)
class NewestRgb:
    """Keeps the newest of the stacked frames, which have `channels` each, as float32 RGB."""

    channels: int

    def __call__(self, image: np.ndarray) -> np.ndarray:
        image = image[..., -self.channels :]
        if self.channels == 4 and image[..., 3].min() < 255:
            raise UserError(
                "the network has three channels, and the images have a fourth that is not an opaque alpha. Choose "
                "three with --env_wrappers, or try tfdist ppo, which keeps them all."
            )
        return (image.repeat(3, axis=2) if self.channels == 1 else image[..., :3]).astype(np.float32, order="C")


@dataclasses.dataclass(frozen=True)
class Resize:
    """Resizes each channel, and keeps the type: bytes are rounded, and floats are not.

    Attributes:
        method: "opencv" is bilinear, "pillow" is bilinear with antialiasing as SciPy's `imresize` was, and "area"
            averages the pixels that each new one covers.
    """

    height: int
    width: int
    method: str

    def __post_init__(self) -> None:
        fits = all(0 < side <= MAX_IMAGE_SIDE for side in (self.height, self.width))
        if not fits or self.method not in ("pillow", *_OPENCV_FILTERS):
            raise ValueError(f"{self} has an impossible size or an unknown method")

    def __call__(self, image: np.ndarray) -> np.ndarray:
        if image.shape[:2] == (self.height, self.width):
            return image
        size, pieces = (self.width, self.height), []
        if self.method == "pillow":
            for plane in image.transpose(2, 0, 1):
                pieces.append(np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR)))
        else:
            # OpenCV rounds bytes differently for some numbers of channels, and trained weights depend on that.
            at_once = 1 if self.method == "opencv" and image.dtype == np.uint8 else _MOST_CHANNELS
            for first in range(0, image.shape[2], at_once):
                channels = image[..., first : first + at_once]
                pieces.append(cv2.resize(channels, size, interpolation=_OPENCV_FILTERS[self.method]))
        return np.dstack(pieces) if len(pieces) > 1 else pieces[0].reshape(self.height, self.width, -1)


@dataclasses.dataclass(frozen=True)
class Flatten:
    """Makes one column of the numbers, [size, 1], so that `Stack` puts earlier observations beside it."""

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        return numbers.reshape(-1, 1)


@dataclasses.dataclass(frozen=True)
class Scale:
    """Divides the numbers."""

    divisor: float

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        return numbers / np.float32(self.divisor)


@dataclasses.dataclass(frozen=True)
class Stack:
    """Joins the last `length` frames along their last axis, oldest first. An episode's first frame fills the stack.

    It comes last, and is the only step with a state. Its NumPy form is therefore a wrapper, `wrapper.FrameStack`.
    """

    length: int


FrameStep = Grey | TruncatePixels | RoundPixels | NewestRgb | Resize | Flatten | Scale
_KINDS = {kind.__name__: kind for kind in typing.get_args(FrameStep | Stack)}


class Preprocessing(NamedTuple):
    """What a network reads of an observation, and what is done to that.

    The images among the parts go through the steps one by one, and are then joined along their channels. The other
    parts are joined into one vector of float32, which goes through the steps only if there is no image.
    """

    parts: Sequence[parts.Part]
    steps: Sequence[FrameStep | Stack] = ()

    @property
    def frame_steps(self) -> list[FrameStep]:
        """The steps that look at one observation alone."""
        return [step for step in self.steps if not isinstance(step, Stack)]

    @property
    def stack_length(self) -> int:
        """The length of the `Stack`, or 0 if there is none."""
        return next((step.length for step in self.steps if isinstance(step, Stack)), 0)

    def as_settings(self) -> dict[str, Any]:
        """The settings with which a run stores it. Each step is its name and then its arguments."""
        steps = tuple((type(step).__name__, *dataclasses.astuple(step)) for step in self.steps)
        return {"observation_parts": tuple(self.parts), "preprocessing": steps}

    @classmethod
    def from_settings(cls, settings: EnvSettings) -> Self:
        """Inverts `as_settings`."""
        return cls(parts.stored(settings.observation_parts), list(map(_parsed, settings.preprocessing or ())))


def _parsed(step: tuple[Any, ...]) -> FrameStep | Stack:
    try:
        name, *arguments = step
        types = [field.type for field in dataclasses.fields(_KINDS[name])]
        return _KINDS[name](*(json_values.as_type(*pair) for pair in zip(arguments, types, strict=True)))
    except (KeyError, TypeError, ValueError):
        raise UserError(f"the run's stored preprocessing has the unknown step {json_values.excerpt(step)}") from None
