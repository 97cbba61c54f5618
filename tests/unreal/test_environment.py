"""Frames, and the environments as UNREAL meets them."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from tests.unreal.fixtures import gym_config
from tfdist.errors import UserError
from tfdist.unreal import frames
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.environment import Environment

STRIPES = np.tile(np.uint8([0, 255]), (10, 6))
RGB = np.dstack([STRIPES] * 3)


def test_pixel_change_averages_cells_inside_the_border():
    before, after = np.zeros((2, 84, 84, 3), np.float32)
    after[:2] = 255
    before[6:8, 2:6, 1] = 255
    expected = np.zeros((20, 20))
    expected[1, 0] = 1 / 6
    np.testing.assert_allclose(frames.pixel_change(before, after), expected, atol=1e-7)


def test_resizing_is_bilinear_and_does_not_round():
    picture = np.zeros((168, 168, 3), np.uint8)
    picture[0, 0] = 1
    assert frames.preprocess(picture)[0, :2, 0].tolist() == [0.25, 0]


def box(array, high=255):
    return Box(0, high, array.shape, array.dtype), array


@pytest.mark.parametrize(
    ("space", "observation"),
    [
        box(STRIPES),
        box(STRIPES[..., None]),
        box(np.dstack([RGB, STRIPES // 2])),
        box(RGB.transpose(2, 0, 1)),
        box(np.float32(RGB / 255), high=1),
        (Dict(view=box(RGB)[0], depth=box(STRIPES)[0], lives=Discrete(3)), {"view": RGB}),
    ],
)
def test_reads_any_kind_of_image(space, observation):
    np.testing.assert_array_equal(frames.picture_reader(space, "Env")(observation), RGB)


def test_an_action_is_repeated_until_the_episode_ends():
    jackpot = Environment(gym_config("Jackpot", action_repeat=None), seed=0)
    twin = gymnasium.make("unreal-test/Jackpot-v0")
    jackpot.reset()
    twin.reset(seed=0)
    for repeats, terminal in ((4, False), (3, True)):
        steps = [twin.step(2) for _ in range(repeats)]
        assert jackpot.step(2) == terminal
        assert jackpot.observation.reward == sum(reward for _, reward, *_ in steps)
        np.testing.assert_array_equal(jackpot.picture, steps[-1][0])
    assert jackpot.score > 0


@pytest.mark.parametrize("actions", [None, 6])
def test_breakout_steps_8_to_16_frames(actions):
    breakout = Environment(UnrealConfig(env_type="atari", env_name="Breakout-v0", num_actions=actions), seed=0)
    breakout.reset()
    for _ in range(20):
        breakout.step(breakout.num_actions - 1)
    assert breakout.num_actions == (actions or 4)
    assert 210 < breakout._env.unwrapped.ale.getEpisodeFrameNumber() < 270


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_type": "gym", "env_name": "CartPole-v1"}, r"one image.*shape \(4,\)"),
        ({"num_actions": 6}, "6 actions, but the maze has 4"),
        ({"health_reward": True}, "is for ViZDoom"),
    ],
)
def test_unsuitable_environments(settings, message):
    with pytest.raises(UserError, match=message):
        Environment(UnrealConfig(**settings))
