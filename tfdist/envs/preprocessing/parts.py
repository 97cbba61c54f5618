"""The parts of an observation that a network reads."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np
from gymnasium import spaces

from tfdist.envs.preprocessing.images import ImageLayout, find_images
from tfdist.envs.structure import Keys, leaves
from tfdist.errors import UserError

NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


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
