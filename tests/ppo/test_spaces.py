"""Every kind of observation and action, from the environment to the network and back."""

import json

import numpy as np
import pytest

from tests.ppo.toys import collector, settings, toy
from tfdist.errors import UserError
from tfdist.ppo.config import PPOConfig
from tfdist.rl.agent import environment


def anything(**spaces):
    return settings(toy("Anything"), env_kwargs=json.dumps(spaces), image_size=36)


def collect(config, steps):
    config = PPOConfig.from_dict(json.loads(json.dumps(config.as_dict(), allow_nan=False)))  # As a worker gets it.
    worker = collector(config)
    samples = worker.collect(envs=1, steps=steps)[0]
    worker.context._opened.close()
    return samples


@pytest.mark.parametrize(
    ("actions", "numbers"),
    [("discrete", 1), ("multi_discrete", 2), ("multi_binary", 2), ("box", 3), ("huge_box", 2), ("scalar_box", 1)],
)
def test_sampled_actions_are_legal_and_varied(actions, numbers):
    taken = collect(anything(actions=actions), steps=30)["actions"]
    assert taken.shape == (30, numbers)
    assert taken.std(axis=0).min() > 0.3


@pytest.mark.parametrize(
    ("observations", "shape", "dtype"),
    [
        ("discrete", (3,), np.float32),
        ("dict", (5,), np.float32),
        ("scalar_box", (), np.float32),
        ("grid", (7, 7, 3), np.float32),
        ("grey", (36, 36, 1), np.uint8),
        ("channels_first", (36, 36, 3), np.uint8),
        ("frames", (36, 36, 6), np.uint8),
    ],
)
def test_observations_become_one_array(observations, shape, dtype):
    seen = collect(anything(observations=observations), steps=2)["images" if dtype == np.uint8 else "numbers"]
    assert (seen.shape, seen.dtype) == ((2, *shape), dtype)


def test_an_image_keeps_its_channels_when_they_move_last():
    with environment.make_environment(anything(observations="channels_first")) as env:
        raw, prepared = env.unwrapped.reset()[0], env.reset()[0]
    assert prepared.mean(axis=(0, 1)) == pytest.approx(raw.mean(axis=(1, 2)), abs=0.1)


@pytest.mark.parametrize("env_name", ["ALE/Pong-v5", "PongNoFrameskip-v4", "ALE/Backgammon-v5"])
def test_atari_is_four_grey_frames_with_each_action_held_for_four(env_name):
    with environment.make_environment(PPOConfig(env_name=env_name)) as env:
        _, before = env.reset(seed=0)
        observation, *_, after = env.step(0)
    assert observation.shape == (84, 84, 4)
    assert after["frame_number"] - before["frame_number"] == 4


def test_an_id_that_skips_frames_is_max_pooled_and_keeps_its_time_limit():
    def frames(env_name, env_kwargs, **settings):
        with environment.make_environment(PPOConfig(env_name=env_name, env_kwargs=env_kwargs, **settings)) as env:
            env.reset(seed=0)
            return [env.step(1) for _ in range(40)]

    skipping = frames("ALE/Breakout-v5", '{"repeat_action_probability": 0, "max_episode_steps": 40}')
    np.testing.assert_array_equal(skipping[30][0], frames("BreakoutNoFrameskip-v4", "")[30][0])
    assert [truncated for *_, truncated, _ in skipping].index(True) >= 32  # Up to 30 idle frames count too.
    assert frames("ALE/Breakout-v5", "", pool_frames=False)[0][4]["frame_number"] > skipping[0][4]["frame_number"]


def test_vizdoom_is_its_screen():
    pytest.importorskip("vizdoom")
    seen = collect(settings("VizdoomHealthGathering-v1", image_size=36), steps=2)["images"]
    assert seen.shape == (2, 36, 36, 3)
    assert seen.std() > 5


@pytest.mark.parametrize(
    ("spaces", "message"),
    [
        ({"actions": "dict"}, "the actions of .* are Dict"),
        ({"actions": "integer_box"}, "a Box of floats"),
        ({"observations": "sequence"}, "observes Sequence"),
        ({"colour": "red"}, "refuses --env_kwargs=.*colour"),
    ],
)
def test_what_cannot_be_learned_is_refused(spaces, message):
    with pytest.raises(UserError, match=message):
        anything(**spaces)
