"""Any Gymnasium environment with discrete actions, as the Q network sees it."""

import gymnasium
import numpy as np

from tfdist.async_q.config import AsyncQConfig
from tfdist.envs.factory import closing_on_error, find_spec, is_atari, make_env
from tfdist.envs.games import atari
from tfdist.envs.preprocessing import parts, steps
from tfdist.envs.preprocessing.steps import Preprocessing
from tfdist.envs.preprocessing.wrapper import preprocess, with_preprocessing
from tfdist.envs.wrappers.game_rules import GameRules, numbered_actions
from tfdist.errors import UserError


def make_environment(config: AsyncQConfig, *, training: bool, render_mode: str | None = None) -> gymnasium.Env:
    """An environment that observes the last frames along its last axis. A frame is grey images, or a vector.

    The original's `training` differs from play in two ways. A lost life costs 1 and ends the episode, and the next
    episode starts with the last one's frames.
    """
    palette = _shows_the_screen(config)
    cheapest = {"obs_type": "ram"} if palette else {}  # `GreyScreen` asks the emulator, and ignores this observation.
    env = make_env(
        config.env_name,
        config,
        num_actions=config.num_actions,
        render_mode=render_mode,
        defaults=cheapest,
        frame_size=(config.screen_height, config.screen_width) if config.atari_protocol else None,
    )
    originals_lives = training and config.episodic_life is None and not config.atari_protocol
    with closing_on_error(env):
        env = numbered_actions(env, "Q-learning")
        env = GameRules(
            env, action_repeat=config.action_repeat, random_start=config.random_start, episodic_lives=originals_lives
        )
        if palette:
            screen = parts.Part((), atari.screen_shape(env, {}), "uint8", layout=parts.ImageLayout(0, 3, False))
            env, preprocessing = atari.GreyScreen(env), _grey_frames(screen, config)
        elif image := parts.main_image(env, config.image_rule or "standard"):
            preprocessing = _grey_frames(image, config)
        else:
            preprocessing = _numbers(env, config)
        return preprocess(env, preprocessing, keep_stack=training and not config.corrected)


class ActorMaker:
    """Builds a worker's environments for training, one at each call. With `--display`, the first has a window."""

    def __init__(self, config: AsyncQConfig) -> None:
        if config.display and config.vectorization_mode == "async":
            raise UserError("--display shows an environment of the worker's own process: use --vectorization_mode=sync")
        self._config, self._render_mode = config, "human" if config.display else None

    def __call__(self) -> gymnasium.Env:
        render_mode, self._render_mode = self._render_mode, None
        return make_environment(self._config, training=True, render_mode=render_mode)


def fit_to_environment(config: AsyncQConfig, env: gymnasium.Env) -> AsyncQConfig:
    """Fills in the number of actions, the shape of a frame, and the preprocessing."""
    assert isinstance(env.action_space, gymnasium.spaces.Discrete) and env.observation_space.shape
    *frame_shape, depth = env.observation_space.shape
    return with_preprocessing(config, env).replace(
        frame_shape=tuple(frame_shape),
        planes=depth // config.history_length,
        num_actions=int(env.action_space.n),
    )


def _shows_the_screen(config: AsyncQConfig) -> bool:
    """Whether this is an Atari game that observes its colour screen, with no wrapper that could change that."""
    spec = find_spec(config.env_name)
    wrapped = config.atari_protocol or config.env_wrappers or spec.additional_wrappers
    in_colour = "obs_type" not in config.env_arguments() and spec.kwargs.get("obs_type", "rgb") == "rgb"
    return is_atari(config.env_name) and in_colour and not (wrapped or config.uses_vector_entry_point)


def _grey_frames(part: parts.Part, config: AsyncQConfig) -> Preprocessing:
    """An RGB frame becomes one grey plane. Any other channels are planes of their own."""
    to_bytes = steps.Grey() if part.image and part.image.channels == 3 else steps.TruncatePixels()
    resize = steps.Resize(config.screen_height, config.screen_width, config.resize_filter)
    return Preprocessing([part], [to_bytes, resize, steps.Stack(config.history_length)])


def _numbers(env: gymnasium.Env, config: AsyncQConfig) -> Preprocessing:
    """Bytes, such as an Atari game's memory, are scaled to 0 to 1. A user's torso gets them whole: they may be ids."""
    space = env.observation_space
    are_bytes = space.dtype == np.uint8 and np.all(getattr(space, "high", 0) == 255)
    scale = [steps.Scale(255)] if are_bytes and (config.scale_integers or not config.network) else []
    return Preprocessing(parts.all_as_numbers(env), [steps.Flatten(), *scale, steps.Stack(config.history_length)])
