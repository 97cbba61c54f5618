"""Applies a `Preprocessing` to an environment, and gives the settings with which a run stores it."""

from collections.abc import Mapping
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium import spaces

from tfdist.envs.preprocessing.steps import Flatten, Preprocessing
from tfdist.envs.settings import EnvSettings
from tfdist.envs.structure import key_order, leaves, part_of

S = TypeVar("S", bound=EnvSettings)


def preprocess(env: gymnasium.Env, preprocessing: Preprocessing, *, keep_stack: bool = False) -> gymnasium.Env:
    """Wraps an environment from `make_env`, so that it observes the network's input.

    That is the images or the numbers, or a pair of them if there are both. `keep_stack` is `FrameStack`'s.
    """
    space, has_image = env.observation_space, any(part.image for part in preprocessing.parts)
    if has_image or preprocessing.steps or not isinstance(space, spaces.Box) or space.dtype != np.float32:
        env = _Frames(env, preprocessing)
    if preprocessing.stack_length:
        env = FrameStack(env, preprocessing.stack_length, keep_stack)
    vars(env)["declared_preprocessing"] = preprocessing
    return env


def preprocessing_of(env: gymnasium.Env) -> Preprocessing:
    """What `preprocess` was given for this environment."""
    return env.get_wrapper_attr("declared_preprocessing")


def with_preprocessing(settings: S, env: gymnasium.Env) -> S:
    """The settings, with all that `act` needs to know of a preprocessed environment."""
    actions = env.get_wrapper_attr("users_env").action_space
    return settings.replace(
        **preprocessing_of(env).as_settings(),
        observation_keys=key_order(env, settings.observation_keys),
        first_action=int(actions.start) if isinstance(actions, spaces.Discrete) else 0,
    )


def is_up_to_date(settings: EnvSettings, stored: Mapping[str, Any]) -> bool:
    """Whether the checkpoint stores its preprocessing, and no flag has been changed from which that might follow."""
    return settings.preprocessing is not None and not settings.differences(stored)


def describe_reading(env: gymnasium.Env, shape: tuple[int, ...] | None = None) -> str:
    """One line on how the environment's spaces are read. The network's input has `shape`, or else that of `env`."""
    users_env = env.get_wrapper_attr("users_env")
    space = users_env.observation_space
    seen, reading = f"{space.dtype}{list(space.shape)}" if isinstance(space, spaces.Box) else space, "numbers"
    if env.has_wrapper_attr("declared_preprocessing"):
        parts = {part.keys: part for part in preprocessing_of(env).parts}
        skipped = [f"{'_'.join(map(str, keys))} is skipped" for keys, _ in leaves(space) if keys not in parts]
        if (whole := parts.get(())) and whole.image:
            seen, reading = f"{whole.dtype}{list(whole.screen or whole.shape)}", str(whole.image)
        elif skipped or any(part.image for part in parts.values()):
            read = [f"{part.name} as {part.image or 'numbers'}" for part in parts.values()]
            reading = f"parts ({'; '.join(read + skipped)})"
    shape = shape or env.observation_space.shape
    size = f", and given to the network as {list(shape)}" if shape else ""
    line = f"{env.get_wrapper_attr('env_name')} observes {seen}, read as {reading}{size}."
    return " ".join(f"{line} Its actions are {users_env.action_space}.".split())


class _Frames(gymnasium.ObservationWrapper):
    """Reads the parts, and applies every step but the stack. Without a render mode, it renders the image it read."""

    def __init__(self, env: gymnasium.Env, preprocessing: Preprocessing) -> None:
        super().__init__(env)
        found: dict[Any, Any] = dict(leaves(env.observation_space))
        self._images = {part.keys: part.image for part in preprocessing.parts if part.image}
        self._numbers = {part.keys: found[part.keys] for part in preprocessing.parts if not part.image}
        self._steps = preprocessing.frame_steps
        self._is_one_box = isinstance(env.observation_space, spaces.Box)

        # The shapes and types of the results are found by preprocessing white images, and numbers that are 0.
        self._last_images = [np.full_like(layout.read(found[keys].low), 255) for keys, layout in self._images.items()]
        boxes = []
        if self._images:
            example = self._joined_images()
            boxes.append(spaces.Box(0, 255, example.shape, example.dtype.type))
        if self._numbers:
            shape = found[()].shape if self._is_one_box else sum(map(spaces.flatdim, self._numbers.values()))
            example = np.zeros(shape, np.float32)
            boxes.append(spaces.Box(-np.inf, np.inf, (example if self._images else self._apply(example)).shape))
        self.observation_space = boxes[0] if len(boxes) == 1 else spaces.Tuple(boxes)

    def observation(self, observation: Any) -> Any:
        if not self._images:
            return self._apply(self._joined_numbers(observation))
        self._last_images = [layout.read(part_of(observation, keys)) for keys, layout in self._images.items()]
        return (self._joined_images(), self._joined_numbers(observation)) if self._numbers else self._joined_images()

    def only_reshapes(self, info: dict[str, Any]) -> bool:
        """Whether it just gives the same numbers as float32, perhaps in another shape."""
        return self._is_one_box and not self._images and all(isinstance(step, Flatten) for step in self._steps)

    def render(self) -> Any:
        if self.render_mode is not None or not self._images:
            return self.env.render()
        image, is_rgb = self._last_images[0], next(iter(self._images.values())).channels == 3
        return (image[..., -3:] if is_rgb and image.shape[2] > 1 else image[..., [-1, -1, -1]]).astype(np.uint8)

    def _joined_images(self) -> np.ndarray:
        images = self._last_images
        return self._apply(images[0]) if len(images) == 1 else np.dstack([self._apply(image) for image in images])

    def _joined_numbers(self, observation: Any) -> np.ndarray:
        """An observation that is a single `Box` keeps its shape. Any other becomes a vector."""
        if self._is_one_box:
            return np.array(observation, np.float32)
        flat: list[Any] = [spaces.flatten(space, part_of(observation, keys)) for keys, space in self._numbers.items()]
        return np.concatenate(flat, dtype=np.float32)

    def _apply(self, array: np.ndarray) -> np.ndarray:
        for step in self._steps:
            array = step(array)
        return array


class FrameStack(gymnasium.ObservationWrapper):
    """The step `Stack`.

    With `keep_stack`, an episode starts with the stack that the last one left, and its own first frame is never seen.
    That is how the original async Q trains.
    """

    def __init__(self, env: gymnasium.Env, length: int, keep_stack: bool = False) -> None:
        super().__init__(env)
        frame = env.observation_space
        assert isinstance(frame, spaces.Box)
        self._length, self._keep_stack, self._depth = length, keep_stack, frame.shape[-1]
        self._stack: Any = None
        self.observation_space = spaces.Box(
            np.tile(frame.low, length), np.tile(frame.high, length), dtype=frame.low.dtype.type
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        frame, info = self.env.reset(seed=seed, options=options)
        if self._stack is None or not self._keep_stack:
            self._stack = np.tile(frame, self._length)
        return self._stack, info

    def only_reshapes(self, info: dict[str, Any]) -> bool:
        """Whether the stack is always the newest frame alone."""
        return self._length == 1 and not self._keep_stack

    def observation(self, observation: np.ndarray) -> np.ndarray:
        if self._length == 1:  # Nothing moves, and beside a cheap simulator the slices below are costly.
            self._stack = observation.astype(self._stack.dtype)
            return self._stack
        moved, depth = np.empty(self._stack.shape, self._stack.dtype), self._depth
        # The frames are interleaved in memory, so shifting the flat buffer by `depth` shifts them all in one copy.
        moved.reshape(-1)[:-depth] = self._stack.reshape(-1)[depth:]
        moved[..., -depth:] = observation
        self._stack = moved
        return moved
