"""ViZDoom, with its real engine."""

import contextlib

import numpy as np
import pytest

from tfdist.settings import arguments
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.environment import Environment

pytest.importorskip("vizdoom")


@pytest.fixture(autouse=True)
def leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


def episode(flags, policy, seed=0):
    config = arguments.parse(UnrealConfig, flags, "unreal").settings
    with contextlib.closing(Environment(config, seed)) as doom:
        doom.reset()
        seen, ended = [], False
        while not ended:
            ended = doom.step(policy(len(seen)))
            seen.append(doom.observation)
        return seen, doom.score


def test_standing_still_dies_with_the_games_own_rewards():
    seen, score = episode(["--preset=health_gathering", "--nohealth_reward"], lambda t: 0)
    assert [observation.reward for observation in seen] == [4] * 95 + [-96]
    assert score == 284
    assert seen[-1].frame.any() and np.array_equal(seen[-1].frame, seen[-2].frame)


def test_health_reward_pays_for_medkits_and_keeps_the_score():
    actions = np.random.default_rng(0).choice([1, 1, 1, 2], 600).tolist()
    (plain, plain_score), (shaped, score) = (
        episode(["--preset=health_gathering", flag], actions.__getitem__, seed=3)
        for flag in ("--nohealth_reward", "--health_reward")
    )
    assert score == plain_score == sum(observation.reward for observation in plain) > 284
    assert {observation.reward for observation in shaped[:-1]} == {0, 1}
    assert shaped[-1].reward == -1


def test_my_way_home_times_out():
    seen, score = episode(["--preset=my_way_home"], lambda t: 0)
    assert (len(seen), seen[0].frame.shape) == (525, (84, 84, 3))
    assert score == pytest.approx(-0.21)
