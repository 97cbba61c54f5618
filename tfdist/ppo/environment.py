"""Builds a user's environment so that it observes one array, and reads its spaces into the settings."""

import functools
from typing import Any, TypeVar

import cv2
import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from tfdist.envs.doom import DoomEnv, is_doom
from tfdist.envs.making import find_spec, is_atari, make_env
from tfdist.errors import UserError
from tfdist.ppo.config import GymConfig

C = TypeVar("C", bound=GymConfig)

_SMALLEST_IMAGE = 16  # Smaller grids of bytes are symbols, which resizing would blur.
_UNBOUNDED = 1e18  # Some environments write the largest float for "no bound".
_ATARI_REPEAT = _ATARI_FRAMES = 4


class _Pictures(wrappers.TransformObservation):
    """Observes a square uint8 [height, width, channels]."""

    def __init__(self, env: gymnasium.Env, side: int) -> None:
        shape = env.observation_space.shape
        assert shape is not None
        channels = _channels_last(np.zeros(shape, np.uint8)).shape[2]
        space = spaces.Box(0, 255, (side, side, channels), np.uint8)
        super().__init__(env, functools.partial(_square, side=side), space)


def build(config: GymConfig, **kwargs: Any) -> gymnasium.Env:
    """The environment, observing either a square picture or an array of numbers."""
    env = _make(config, {**config.env_arguments(), **kwargs})
    space = env.observation_space
    if _is_image(space):
        return _Pictures(_atari(env, config) if is_atari(config.env_name) else env, config.image_size)
    if isinstance(space, spaces.Box):
        return env
    if space.is_np_flattenable and not _holds_image(space):
        return wrappers.FlattenObservation(env)
    env.close()
    raise UserError(
        f"{config.env_name} observes {space}. PPO takes one image, or numbers of a fixed count: register the "
        "environment with a wrapper that gives either."
    )


def with_spaces(config: C) -> C:
    """The settings, with the environment's spaces in them."""
    env = build(config)
    env.close()
    return config.replace(
        observation_shape=env.observation_space.shape,
        images=isinstance(env, _Pictures),
        action_shape=env.action_space.shape,
        discrete=not isinstance(env.action_space, spaces.Box),
        action_bounds=_action_bounds(env.action_space, config.env_name),
    )


def require_fit(config: GymConfig, trained: GymConfig) -> None:
    """Raises `UserError` unless a network trained in one environment can act in the other."""
    ours, theirs = describe_spaces(config), describe_spaces(trained)
    if ours != theirs or config.action_bounds != trained.action_bounds:
        raise UserError(
            f"the checkpoint was trained in {trained.env_name}, with {' and '.join(theirs.values())}; "
            f"{config.env_name} has {' and '.join(ours.values())}"
        )


def describe_spaces(config: GymConfig) -> dict[str, str]:
    """The observations and the actions, in words."""
    ranges = ", ".join(
        f"{-np.inf if low is None else low:g} to {np.inf if high is None else high:g}"
        for low, high in dict.fromkeys(config.action_bounds)
    )
    shape = f" {list(config.action_shape)}" if config.action_shape else ""
    return {
        "observations": f"{'images' if config.images else 'vectors'} {list(config.observation_shape)}",
        "actions": f"{'discrete' if config.discrete else 'continuous'} actions{shape} from {ranges}",
    }


def _make(config: GymConfig, kwargs: dict[str, Any]) -> gymnasium.Env:
    try:
        return (DoomEnv if is_doom(config.env_name) else make_env)(config.env_name, **kwargs)
    except (TypeError, ValueError, AssertionError, KeyError) as error:
        if not config.env_kwargs:
            raise
        raise UserError(f"{config.env_name} refuses --env_kwargs={config.env_kwargs}: {error}") from error


def _atari(env: gymnasium.Env, config: GymConfig) -> gymnasium.Env:
    """Grey frames in stacks of four, after a random start. Actions are repeated unless the id already does so."""
    skip = {**find_spec(config.env_name).kwargs, **config.env_arguments()}.get("frameskip")
    env = wrappers.AtariPreprocessing(env, frame_skip=_ATARI_REPEAT if skip == 1 else 1, screen_size=config.image_size)
    return wrappers.FrameStackObservation(env, _ATARI_FRAMES)


def _is_image(space: gymnasium.Space) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or len(space.shape) not in (2, 3, 4):
        return False
    return min(_channels_last(space.low).shape[:2]) >= _SMALLEST_IMAGE


def _holds_image(space: gymnasium.Space) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return any(map(_holds_image, space.values() if isinstance(space, spaces.Dict) else space))
    return _is_image(space)


def _channels_last(image: np.ndarray) -> np.ndarray:
    """From [H, W], [H, W, C], [C, H, W] or a stack [frames, H, W, C]."""
    if image.ndim == 4:
        return np.concatenate(image, axis=2)
    if image.ndim == 3 and image.shape[0] < min(image.shape[1:]):
        return image.transpose(1, 2, 0)
    return np.atleast_3d(image)


def _square(image: np.ndarray, side: int) -> np.ndarray:
    image = _channels_last(np.asarray(image, np.uint8))
    if image.shape[:2] == (side, side):
        return image
    # OpenCV's area filter takes at most four channels at a time.
    parts = [image[..., first : first + 4] for first in range(0, image.shape[2], 4)]
    return np.dstack([cv2.resize(part, (side, side), interpolation=cv2.INTER_AREA) for part in parts])


def _action_bounds(space: gymnasium.Space, env_name: str) -> tuple[tuple[float | None, float | None], ...]:
    low: Any
    high: Any
    if isinstance(space, spaces.Discrete):
        low, high = space.start, space.start + space.n - 1
    elif isinstance(space, spaces.MultiDiscrete):
        low, high = space.start, space.start + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(space.shape, int), np.ones(space.shape, int)
    elif isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        low, high = space.low, space.high
    else:
        raise UserError(
            f"the actions of {env_name} are {space}. PPO takes Discrete, MultiDiscrete, MultiBinary or a Box of "
            "floats: register the environment with a wrapper that takes one of these."
        )
    lows, highs = ([x if abs(x) < _UNBOUNDED else None for x in np.ravel(side).tolist()] for side in (low, high))
    return tuple(zip(lows, highs, strict=True))
