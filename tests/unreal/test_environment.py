"""Frames, and the environments as UNREAL meets them."""

import cv2
import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from tests.async_q import tasks
from tests.unreal.fixtures import gym_config
from tfdist.errors import UserError
from tfdist.rl.environments.base import TrackedEnv
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.environment import make_environment
from tfdist.unreal.experience import pixel_change

STRIPES = np.tile(np.uint8([0, 255]), (10, 6))
RGB = np.dstack([STRIPES] * 3)


def test_pixel_change_averages_cells_inside_the_border():
    before, after = np.zeros((2, 84, 84, 3), np.float32)
    after[:2] = 255
    before[6:8, 2:6, 1] = 255
    expected = np.zeros((20, 20))
    expected[1, 0] = 1 / 6
    np.testing.assert_allclose(pixel_change(before, after), expected, atol=1e-7)


def test_resizing_is_bilinear_and_does_not_round():
    image = np.zeros((168, 168, 3), np.uint8)
    image[0, 0] = 1
    assert first_frame(*box(image))[0, :2, 0].tolist() == [0.25, 0]


def box(array, high=255):
    return Box(0, high, array.shape, array.dtype), array


@pytest.mark.parametrize(
    ("space", "observation"),
    [
        box(STRIPES),
        box(STRIPES[..., None]),
        box(np.dstack([RGB, STRIPES | 255])),
        box(RGB.transpose(2, 0, 1)),
        box(np.stack([0 * RGB, RGB])),
        box(np.float32(RGB / 255), high=1),
        (
            Dict(view=box(RGB)[0], depth=box(STRIPES)[0], lives=Discrete(3)),
            {"view": RGB, "depth": 0 * STRIPES, "lives": 1},
        ),
    ],
)
def test_reads_any_kind_of_image(space, observation):
    np.testing.assert_array_equal(first_frame(space, observation), cv2.resize(np.float32(RGB), (84, 84)))


def first_frame(space, observation, **settings):
    name = tasks.register("Seen-v0", tasks.Constant, space=space, observation=observation)
    return make_environment(UnrealConfig(env_type="gym", env_name=name, **settings)).reset()[0].frame


def test_a_fourth_channel_that_says_something_is_only_dropped_by_old_runs():
    seen = box(np.dstack([RGB, STRIPES // 2]))
    with pytest.raises(UserError, match="not an opaque alpha"):
        first_frame(*seen)
    np.testing.assert_array_equal(
        first_frame(*seen, image_rule="grid_within_255"), cv2.resize(np.float32(RGB), (84, 84))
    )


def test_an_action_is_repeated_until_the_episode_ends():
    jackpot = TrackedEnv(make_environment(gym_config("Jackpot", action_repeat=None)), seed=0)
    twin = gymnasium.make("unreal-test/Jackpot-v0")
    twin.reset(seed=0)
    for repeats, terminal in ((4, False), (3, True)):
        steps = [twin.step(2) for _ in range(repeats)]
        assert jackpot.step(2)[1] == terminal
        assert jackpot.observation.reward == sum(reward for _, reward, *_ in steps)
        np.testing.assert_array_equal(jackpot.env.render(), steps[-1][0])
    assert jackpot.score > 0


@pytest.mark.parametrize("actions", [None, 6])
def test_breakout_steps_8_to_16_frames(actions):
    breakout = make_environment(UnrealConfig(env_type="atari", env_name="Breakout-v0", num_actions=actions))
    breakout.reset(seed=0)
    for _ in range(20):
        breakout.step(breakout.action_space.n - 1)
    assert breakout.action_space.n == (actions or 4)
    assert 210 < breakout.unwrapped.ale.getEpisodeFrameNumber() < 270


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_type": "gym", "env_name": "CartPole-v1"}, r"one image.*\(4,\)"),
        ({"num_actions": 6}, r"6 actions, but those of tfdist/Maze-v0 are Discrete\(4\)"),
        ({"health_reward": True}, "is for ViZDoom"),
    ],
)
def test_unsuitable_environments(settings, message):
    with pytest.raises(UserError, match=message):
        make_environment(UnrealConfig(**settings))
