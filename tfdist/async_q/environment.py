"""Any gymnasium environment with discrete actions, as the agent sees it."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformObservation

from tfdist.async_q.config import SMALLEST_SIDE, AsyncQConfig
from tfdist.envs import atari
from tfdist.envs.making import find_spec, is_atari, make_env
from tfdist.errors import UserError

_COLOUR_DEPTHS = (1, 3, 4)


def fit_to_environment(config: AsyncQConfig) -> AsyncQConfig:
    """Fills in the number of actions and the shape of a frame."""
    game = make_game(config, training=False)
    game.close()
    assert isinstance(game.action_space, spaces.Discrete)
    return config.replace(frame_shape=game.observation_space.shape, num_actions=int(game.action_space.n))


def with_suitable_defaults(config: AsyncQConfig) -> AsyncQConfig:
    """For a new run, replaces those defaults of the original that only suit Atari pictures."""
    if not is_atari(config.env_name):
        # The first action need not be idle, and no old run depends on the original's defects here.
        config = config.with_defaults(random_start=0, corrected=True)
    return config if config.pictures else config.with_defaults(history_length=1, initializer="he")


def make_game(config: AsyncQConfig, *, training: bool, render_mode: str | None = None) -> gymnasium.Env:
    """An environment whose observations are single frames: grey pictures, or vectors."""
    options: dict[str, Any] = {}
    if render_mode:
        _require_rendering(config.env_name, render_mode)
        options["render_mode"] = render_mode
    screen = is_atari(config.env_name) and find_spec(config.env_name).kwargs.get("obs_type", "rgb") == "rgb"
    if screen:
        options["obs_type"] = "ram"  # The cheapest observation to ask for; GreyScreen does not use it.
    env = make_env(config.env_name, num_actions=config.num_actions, **options)

    actions = env.action_space
    if not isinstance(actions, spaces.Discrete):
        env.close()
        raise UserError(
            f"Q-learning needs discrete actions, but those of {config.env_name} are {actions}. "
            "`tfdist ppo` takes continuous ones."
        )
    if actions.start:
        env = TransformAction(env, lambda index: actions.start + index, spaces.Discrete(actions.n))
    env = atari.GameRules(
        env, action_repeat=config.action_repeat, random_start=config.random_start, episodic_lives=training
    )
    return _observe_frames(atari.GreyScreen(env) if screen else env, config)


def _require_rendering(env_name: str, render_mode: str) -> None:
    """Tries drawing before play begins. Gymnasium makes a window out of "rgb_array" where it must."""
    with make_env(env_name) as env:
        modes = env.metadata.get("render_modes", ())
    if "rgb_array" not in modes and render_mode not in modes:
        raise UserError(f"{env_name} draws no pictures, so there is nothing to show or record")
    if "rgb_array" in modes:
        with make_env(env_name, render_mode="rgb_array") as env:
            env.reset()
            try:
                env.render()
            except gymnasium.error.DependencyNotInstalled as error:
                raise UserError(f"{env_name} cannot be drawn: {error}") from None


def _observe_frames(env: gymnasium.Env, config: AsyncQConfig) -> gymnasium.Env:
    space = env.observation_space
    if to_grey := _picture_reader(space):
        size = (config.screen_height, config.screen_width)
        frames = spaces.Box(0, 255, size, np.uint8)
        return TransformObservation(env, lambda seen: atari.resize(to_grey(seen), *size, config.resize_filter), frames)
    if not space.is_np_flattenable:
        env.close()
        raise UserError(f"the observations of {config.env_name} have no fixed size: {space}")
    scale = np.float32(255 if space.dtype == np.uint8 and np.all(getattr(space, "high", 0) == 255) else 1)
    vectors = spaces.Box(-np.inf, np.inf, (spaces.flatdim(space),), np.float32)
    return TransformObservation(env, lambda seen: np.asarray(spaces.flatten(space, seen), np.float32) / scale, vectors)


def _picture_reader(space: spaces.Space) -> Callable[[Any], np.ndarray] | None:
    """The function from an observation to grey bytes, if the space is a picture or a dictionary with one."""
    if isinstance(space, spaces.Dict):
        for key in sorted(space, key=lambda key: key != "screen"):  # ViZDoom's other pictures are depth and maps.
            if read := _picture_reader(space[key]):
                return lambda seen: read(seen[key])
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3) or not space.is_bounded():
        return None
    channels_first = len(space.shape) == 3 and space.shape[2] not in _COLOUR_DEPTHS

    def channels_last(picture: np.ndarray) -> np.ndarray:
        return np.moveaxis(picture, 0, 2) if channels_first else np.atleast_3d(picture)

    height, width, depth = channels_last(space.low).shape
    if depth not in _COLOUR_DEPTHS or min(height, width) < SMALLEST_SIDE:
        return None
    low, high = float(space.low.min()), float(space.high.max())

    def to_grey(picture: np.ndarray) -> np.ndarray:
        picture = channels_last(picture)
        if (low, high) != (0, 255):
            picture = (picture - low) * (255 / (high - low))
        return picture[..., 0].astype(np.uint8, copy=False) if depth == 1 else atari.to_grey(picture)

    return to_grey
