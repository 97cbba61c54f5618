"""Any Gymnasium environment, as PPO's network sees it, and its spaces as settings."""

import functools
from typing import Any, TypeVar

import cv2
import gymnasium
import numpy as np
from gymnasium import spaces

from tfdist.envs import atari, doom, images, old_readings, wrappers
from tfdist.envs.making import closing_on_error, find_spec, is_atari, is_doom, make_env
from tfdist.errors import UserError
from tfdist.ppo.config import GymConfig

C = TypeVar("C", bound=GymConfig)

_UNBOUNDED = 1e18  # Some environments write the largest float for "no bound".
_ATARI_FRAMES = 4


def make_environment(config: GymConfig, render_mode: str | None = None) -> gymnasium.Env:
    """Observes a square uint8 [height, width, channels], or an array of float32."""
    name = config.env_name
    arguments = find_spec(name).kwargs | config.env_arguments()
    is_screen = is_atari(name) and arguments.get("obs_type") != "ram" and not arguments.get("sound_obs")
    if is_screen:
        env = _make_atari(config, arguments, render_mode)
    else:
        env = make_env(name, config, render_mode=render_mode, defaults=doom.QUICK if is_doom(name) else None)
    with closing_on_error(env):
        space = env.observation_space
        layout = images.find_image(env, old_readings.ppo if config.old_reading else images.image_layout)
        if layout is None and isinstance(space, spaces.Box):
            return env if space.dtype == np.float32 else wrappers.Numbers(env, space.shape)
        parts = dict(images.leaves(space))
        if layout and len(parts) > 1 and not is_doom(name):
            if parts[layout.keys].dtype == np.uint8:
                raise UserError(f"{name} observes {space}. PPO takes one image or numbers: choose with --env_wrappers.")
            layout = None  # It may as well be a table.
        if layout is None:
            return wrappers.Numbers(env)
        env = wrappers.Images(env, layout, functools.partial(_square, side=config.image_size))
    return wrappers.FrameStack(env, _ATARI_FRAMES) if is_screen and not layout.frames else env


def with_spaces(config: C, env: gymnasium.Env) -> C:
    """The settings, with the environment's spaces in them."""
    return config.replace(
        observation_shape=env.observation_space.shape,
        images=env.observation_space.dtype == np.uint8,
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


def _make_atari(config: GymConfig, arguments: dict[str, Any], render_mode: str | None) -> gymnasium.Env:
    """Grey frames after a random start. Each is the brighter of an action's last two, since sprites flicker."""
    skip, size = arguments.get("frameskip", atari.FRAME_SKIP), (config.image_size, config.image_size)
    if config.atari_protocol or skip == 1 or (isinstance(skip, int) and not config.old_reading):
        return make_env(config.env_name, config, render_mode=render_mode, frame_size=size)
    unpooled = functools.partial(atari.StandardFrames, skip=1, size=size, noop_max=config.noop_max)  # The id skips.
    return make_env(config.env_name, config, render_mode=render_mode, prepare=unpooled, defaults={"obs_type": "ram"})


def _square(image: np.ndarray, side: int) -> np.ndarray:
    if image.dtype != np.uint8:
        image = image.round().astype(np.uint8)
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
            "floats: give it one of these with --env_wrappers."
        )
    lows, highs = ([x if abs(x) < _UNBOUNDED else None for x in np.ravel(side).tolist()] for side in (low, high))
    return tuple(zip(lows, highs, strict=True))
