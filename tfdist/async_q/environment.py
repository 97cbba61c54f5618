"""Any Gymnasium environment with discrete actions, as the Q network sees it."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from tfdist.async_q.config import AsyncQConfig
from tfdist.envs import atari, images, key_order, old_readings, wrappers
from tfdist.envs.making import closing_on_error, find_spec, is_atari, make_env
from tfdist.envs.parts import Part, parts_read
from tfdist.rl.distributions import sample
from tfdist.rl.rollouts import Actor, Decision, collect

_BACKGROUND_STEPS = 300


def make_environment(config: AsyncQConfig, *, training: bool, render_mode: str | None = None) -> gymnasium.Env:
    """Observes states: the last frames along the last axis, each of them grey images or a vector.

    In the original's training a lost life costs 1 and ends an episode, and the next one's first frame is never seen.
    """
    palette = _shows_the_screen(config)
    cheapest = {"obs_type": "ram"} if palette else {}  # GreyScreen does not use the observation.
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
        env = wrappers.numbered_actions(env, "Q-learning")
        env = wrappers.GameRules(
            env, action_repeat=config.action_repeat, random_start=config.random_start, episodic_lives=originals_lives
        )
        env = _frames(atari.GreyScreen(env) if palette else env, config)
    return wrappers.FrameStack(env, config.history_length, slide_on=training and not config.corrected)


def fit_to_environment(config: AsyncQConfig, env: gymnasium.Env) -> AsyncQConfig:
    """Fills in the number of actions, the shape of a frame, and the order of its parts."""
    assert isinstance(env.action_space, gymnasium.spaces.Discrete) and env.observation_space.shape
    *frame_shape, depth = env.observation_space.shape
    return config.replace(
        frame_shape=tuple(frame_shape),
        planes=depth // config.history_length,
        num_actions=int(env.action_space.n),
        observation_keys=key_order.to_store(env, config.observation_keys),
    )


def with_reward_bounds(config: AsyncQConfig, env: gymnasium.Env) -> AsyncQConfig:
    """Clipping lets one learning rate serve all Atari games. In any other task it would change which policy is best."""
    clips = env.has_wrapper_attr("ale") and config.clip_rewards is not False
    return config if clips else config.with_defaults(min_reward=None, max_reward=None)


def with_suitable_defaults(config: AsyncQConfig, env: gymnasium.Env) -> AsyncQConfig:
    """For a new run, replaces those defaults of the original that only suit Atari's screens."""
    if config.atari_protocol or not atari.can_idle(env):
        config = config.with_defaults(random_start=0)
    if config.algorithm == "pqn":
        config = config.with_defaults(layer_norm=True, initializer="he")
    if not config.images:
        return config.with_defaults(history_length=1, initializer="he")
    return config.with_defaults(history_length=1) if env.get_wrapper_attr("image_layout").frames else config


def measure_background(config: AsyncQConfig) -> np.ndarray:
    """The median state under random play: whatever seldom changes (Bellemare et al. 2013, arXiv 1207.4708)."""
    rng = np.random.default_rng(config.seed)
    with make_environment(config, training=False) as env:
        actions = env.get_wrapper_attr("action_space").n

        def at_random(_: np.ndarray, allowed: np.ndarray | None = None) -> Decision:
            return rng.integers(actions, size=1) if allowed is None else sample(allowed, rng.random(1)), {}

        rollout = collect([Actor(env, config.seed)], at_random, _BACKGROUND_STEPS)
    return np.median(rollout.observations[::5, 0], axis=0).round().astype(np.float32)


def raw_parts(config: AsyncQConfig) -> tuple[Sequence[Part], int, float]:
    """What is read of the environment's own observations, its first action, and what its numbers are divided by."""
    with contextlib.closing(make_environment(config, training=False)) as env:
        first = int(env.get_wrapper_attr("raw_action_space").start)
        if not _shows_the_screen(config):
            return parts_read(env, config), first, _scale(env.get_wrapper_attr("read_space"), config)
        shape = (*env.get_wrapper_attr("ale").getScreenDims(), 3)
        return [Part((), shape, "uint8", layout=(0, 3, False))], first, 1


def _shows_the_screen(config: AsyncQConfig) -> bool:
    """Whether this is an Atari game that observes its colour screen, untouched by a user."""
    spec = find_spec(config.env_name)
    wrapped = config.atari_protocol or config.env_wrappers or spec.additional_wrappers
    in_colour = "obs_type" not in config.env_arguments() and spec.kwargs.get("obs_type", "rgb") == "rgb"
    return is_atari(config.env_name) and in_colour and not wrapped


def _frames(env: gymnasium.Env, config: AsyncQConfig) -> gymnasium.Env:
    if layout := old_readings.async_q(env) if config.old_reading else images.find_image(env):
        return wrappers.Images(env, layout, functools.partial(_grey_planes, colour=layout.channels == 3, config=config))
    return wrappers.Numbers(env, (-1, 1), scale=_scale(env.observation_space, config))


def _scale(space: gymnasium.Space[Any], config: AsyncQConfig) -> float:
    if config.network and not config.old_torso:  # To a user's torso, bytes may be ids.
        return 1
    return 255 if space.dtype == np.uint8 and np.all(getattr(space, "high", 0) == 255) else 1


def _grey_planes(image: np.ndarray, colour: bool, config: AsyncQConfig) -> np.ndarray:
    """One resized plane for each RGB frame, or else for each channel."""
    greys = atari.to_grey(image.reshape(*image.shape[:2], -1, 3)) if colour else image.astype(np.uint8, copy=False)
    if greys.shape[:2] == (size := (config.screen_height, config.screen_width)):
        return greys
    planes = [atari.resize(grey, *size, config.resize_filter) for grey in greys.transpose(2, 0, 1)]
    return planes[0][..., None] if len(planes) == 1 else np.dstack(planes)
