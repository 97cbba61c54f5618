"""The parts of an observation that a network reads. A run stores them, so that its policy needs no environment."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np
from gymnasium import spaces

from tfdist.envs import atari
from tfdist.envs.chain import layers
from tfdist.envs.images import Layout, leaves
from tfdist.envs.making import find_spec
from tfdist.envs.settings import EnvSettings

Keys = tuple[Any, ...]
NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Part(NamedTuple):
    """One array of an observation, as the environment gives it. It is a tuple of plain values, to survive JSON.

    Attributes:
        keys: The way to it through dictionaries and tuples.
        dtype: Empty for a space that is not one array of numbers.
        choices: Of a part that is read one-hot: each number's first value, and how many it has.
        layout: Of an image: the fields of its `Layout`.
        screen: Of an Atari game's screen: the size of the `StandardFrames` that `layout` reads in its place.
    """

    keys: Keys
    shape: tuple[int, ...]
    dtype: str
    choices: tuple[tuple[int, int], ...] = ()
    layout: tuple[Any, ...] = ()
    screen: tuple[int, ...] = ()

    @classmethod
    def of(cls, keys: Keys, space: spaces.Space, layout: Layout | None = None) -> Self:
        """Describes a space that is neither a dictionary nor a tuple."""
        if not isinstance(space, NUMERIC):
            return cls(keys, (spaces.flatdim(space),), "")
        part = cls(keys, tuple(map(int, space.shape or ())), str(space.dtype))
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
            pairs = zip(np.ravel(space.start).tolist(), np.ravel(counts).tolist(), strict=True)
            return part._replace(choices=tuple(pairs))
        if layout:
            fields = (int(layout.frames), int(layout.channels), bool(layout.channels_first), layout.low, layout.high)
            return part._replace(layout=fields)
        return part

    @property
    def name(self) -> str:
        """Its keys as one word."""
        return "_".join(map(str, self.keys))

    @property
    def image(self) -> Layout | None:
        """How it is laid out, if it is an image."""
        return Layout(*self.layout) if self.layout else None

    @property
    def read_shape(self) -> tuple[int, ...]:
        """Of a part that is not an image: its shape once it is numbers."""
        return (sum(count for _, count in self.choices),) if self.choices else self.shape


def parts_read(env: gymnasium.Env, settings: EnvSettings) -> tuple[Part, ...]:
    """What a recipe reads of its environment's observations."""
    if env.has_wrapper_attr("parts_used"):
        return env.get_wrapper_attr("parts_used")
    found = dict(leaves(env.get_wrapper_attr("read_space")))
    if not env.has_wrapper_attr("image_layout"):
        return tuple(Part.of(keys, space) for keys, space in found.items())
    layout = env.get_wrapper_attr("image_layout")
    part = Part.of(layout.keys, found[layout.keys], layout)
    shortcuts = set(map(type, layers(env))) & {atari.StandardFrames, atari.GreyScreen}
    if not shortcuts or settings.env_wrappers:
        return (part,)
    # These two ask the emulator for a grey screen, but whoever plays the game is given its observation.
    obs_type = (find_spec(env.get_wrapper_attr("env_name")).kwargs | settings.env_arguments()).get("obs_type")
    shape = (*env.get_wrapper_attr("ale").getScreenDims(), *(() if obs_type == "grayscale" else (3,)))
    if atari.StandardFrames in shortcuts:
        return (part._replace(shape=shape, screen=part.shape),)
    return (part._replace(shape=shape, layout=(0, 3, False)),)


def stored(parts: Iterable[Any]) -> list[Part]:
    """The parts again, from settings."""
    return [Part(*fields) for fields in parts]


def torso_space(parts: Sequence[Part], image_shape: tuple[int, ...]) -> spaces.Box | spaces.Dict:
    """What a user's torso is told that it gets: every part as float32, with images of that height and width."""
    boxes: dict[str, Any] = {}
    for part in parts:
        if part.image:
            boxes[part.name] = spaces.Box(0, 255, (*image_shape, part.image.depth))
        else:
            boxes[part.name] = spaces.Box(-np.inf, np.inf, part.read_shape)
    return boxes[""] if "" in boxes else spaces.Dict(list(boxes.items()))


def part_of(observation: Any, keys: Keys) -> Any:
    """Follows the keys."""
    for key in keys:
        observation = observation[key]
    return observation


class Mixed(gymnasium.ObservationWrapper):
    """Reads a dictionary or a tuple part by part, and skips those that are not arrays of numbers.

    The images are converted to one size and joined along their channels, and the other parts make one vector. It
    observes the images, the vector, or if there are both, the pair.
    """

    def __init__(
        self, env: gymnasium.Env, layouts: Mapping[Keys, Layout], convert: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        super().__init__(env)
        found = dict(leaves(env.observation_space))
        usable = {keys: space for keys, space in found.items() if isinstance(space, NUMERIC)}
        self._layouts, self._convert = layouts, convert
        self._numbers = {keys: space for keys, space in usable.items() if keys not in layouts}
        self.parts_used = tuple(Part.of(keys, space, layouts.get(keys)) for keys, space in usable.items())

        words = [f"{part.name} as {part.image or 'numbers'}" for part in self.parts_used]
        skipped = [f"{'_'.join(map(str, keys))} is skipped" for keys in found if keys not in usable]
        self.parts_reading = f"parts ({'; '.join(words + skipped)})"

        kinds: list[spaces.Box] = []
        if layouts:
            example = convert(np.zeros((1, 1, sum(layout.depth for layout in layouts.values())), np.uint8))
            kinds.append(spaces.Box(0, 255, example.shape, np.uint8))
        if self._numbers:
            kinds.append(spaces.Box(-np.inf, np.inf, (sum(map(spaces.flatdim, self._numbers.values())),)))
        self.observation_space = kinds[0] if len(kinds) == 1 else spaces.Tuple(kinds)

    def observation(self, observation: Any) -> Any:
        kinds = []
        if self._layouts:
            kinds.append(np.dstack([self._convert(layout.read(observation)) for layout in self._layouts.values()]))
        if self._numbers:
            flat: list[Any] = [spaces.flatten(space, part_of(observation, k)) for k, space in self._numbers.items()]
            kinds.append(np.concatenate(flat, dtype=np.float32))
        return kinds[0] if len(kinds) == 1 else tuple(kinds)
