"""ViZDoom, with its real engine."""

import contextlib

import numpy as np
import pytest

from tfdist.rl.environments.base import TrackedEnv
from tfdist.settings import arguments
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.environment import make_environment

pytest.importorskip("vizdoom")


@pytest.fixture(autouse=True)
def leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


def episode(flags, policy, seed=0):
    config = arguments.parse(UnrealConfig, flags, "unreal").settings
    with contextlib.closing(TrackedEnv(make_environment(config), seed)) as doom:
        seen, ending = [], (False, False)
        while not any(ending):
            ending = doom.step(policy(len(seen)))[1:]
            seen.append(doom.observation)
        return seen, doom.score, ending


def test_standing_still_dies_with_the_games_own_rewards():
    seen, score, ending = episode(["--preset=health_gathering", "--nohealth_reward"], lambda t: 0)
    assert [observation.reward for observation in seen] == [4] * 95 + [-96]
    assert (score, ending) == (284, (True, False))
    assert seen[-1].frame.any() and np.array_equal(seen[-1].frame, seen[-2].frame)


def test_health_reward_pays_for_medkits_and_keeps_the_score():
    actions = np.random.default_rng(0).choice([1, 1, 1, 2], 600).tolist()
    (plain, plain_score, _), (shaped, score, _) = (
        episode(["--preset=health_gathering", flag], actions.__getitem__, seed=3)
        for flag in ("--nohealth_reward", "--health_reward")
    )
    assert score == plain_score == sum(observation.reward for observation in plain) > 284
    assert {observation.reward for observation in shaped[:-1]} == {0, 1}
    assert shaped[-1].reward == -1


def test_my_way_home_times_out():
    seen, score, ending = episode(["--preset=my_way_home"], lambda t: 0)
    assert (len(seen), seen[0].frame.shape) == (525, (84, 84, 3))
    assert score == pytest.approx(-0.21)
    assert ending == (False, True) and seen[-1].frame.any()


def test_arguments_reach_the_engine():
    seen, _, ending = episode(["--preset=my_way_home", '--env_kwargs={"episode_timeout": 40}'], lambda t: 0)
    assert len(seen) <= 10 and ending == (False, True)
