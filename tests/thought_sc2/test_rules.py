"""The thought game's rules."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.legacy import legacy
from tfdist.envs.thought_game import rules
from tfdist.envs.thought_game.games import Games
from tfdist.errors import UserError
from tfdist.rl.collector import Collector
from tfdist.rl.trajectory import Decision
from tfdist.thought_sc2.rollouts import GameBatch

ID = "tfdist:tfdist/ThoughtGame-v0"


def play(actions, **settings):
    games = Games(1, **settings)
    for action in actions:
        games.step([action])
    return games


def test_all_recorded_games_replay_exactly():
    recorded = dict(np.load(legacy("thought_game/trajectories.npz")))
    assert len(recorded["length"]) == 67
    for i, length in enumerate(recorded["length"]):
        games = Games(1, recorded["difficulty"][i], recorded["distance"][i], recorded["max_steps"][i])
        np.testing.assert_array_equal(games.observations[0], recorded["obs"][i, 0])
        for t in range(length):
            assert not games.over[0]
            games.step(recorded["actions"][i, t : t + 1])
            hidden = games.states[["cell", "enemy_cell", "zealots", "stalkers", "marines", "pool", "enemy_pool"]]
            assert (games.observations[0] == recorded["obs"][i, t + 1]).all(), (i, t)
            assert np.abs(hidden.item() - recorded["hidden"][i, t]).max() <= 1e-6, (i, t)
            assert games.results[0] == recorded["rewards"][i, t]
        assert games.over[0]
        assert games.results[0] == recorded["result"][i]


def test_a_collector_goes_on_into_the_next_games_of_a_batch():
    collector = Collector(GameBatch(Games(2, max_agent_steps=3)), lambda _: Decision(np.array([0, rules.PROBE])))
    trajectory = collector.collect(3)
    assert trajectory.observations["obs"][..., 3].T.tolist() == [[50, 86, 50, 86], [50, 36, 50, 36]]
    assert trajectory.finals.observations["obs"][:, 3].tolist() == [122, 72]
    assert [episode[:2] for episode in trajectory.episodes] == [(0, 2), (0, 2)]


def test_an_opening_worked_by_hand():
    # 50 buys a Probe; 12 workers earn 36 a step. The Probe takes two steps, and then 13 earn 39.
    obs = play([rules.PROBE, 0, 0]).observations[0]
    assert obs[[1, 3, 6, 14, 15, 16]].tolist() == [13, 36 + 36 + 39, 13, 13, 111, 50]


def test_a_site_is_passed_over_after_one_that_finishes():
    two_pylons = [0] * 5 + [rules.PYLON, rules.PYLON]
    assert [play(two_pylons + [0] * wait).observations[0, 9] for wait in range(3)] == [1, 1, 2]


def test_one_round_of_combat_worked_by_hand():
    games = Games(1)
    for name, value in {"zealots": 2, "stalkers": 1, "first_fighter": rules.ZEALOT, "cell": 4, "marines": 20}.items():
        games.states[name] = value
    games.step([0])
    # 2 x 170 + 176 - 20 x 13.07 = 254.7 buys two Zealots and no Stalker; 900 - 50.78 buys 18 Marines.
    assert games.states[["zealots", "stalkers", "marines", "enemy_pool"]].item() == (2, 0, 18, 7000)


def test_doing_nothing_draws_at_level_1_and_loses_at_level_9():
    assert (play([0] * 99).results[0], play([0] * 99).lengths[0], play([0] * 98).over[0]) == (0, 99, False)
    assert play([0] * 99, difficulty=9).results[0] == -1


@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1), st.integers(1, 10), st.integers(2, 9))
def test_a_batch_equals_single_games_and_keeps_the_books(seed, difficulty, distance):
    rng = np.random.default_rng(seed)
    actions = rng.choice(10, size=(299, 8), p=rng.dirichlet(np.ones(10)))
    games = Games(8, difficulty, distance, 300)
    env = gymnasium.make(ID, difficulty=difficulty, max_distance=distance, max_agent_steps=300)
    env.reset()
    for row in actions:
        playing = not games.over[3]
        games.step(row)
        obs = games.observations
        assert obs.min() >= 0
        assert (obs[:, 3] == 50 + obs[:, 15] - obs[:, 16]).all()
        assert (obs[:, 4] == obs[:, 17] - obs[:, 18]).all()
        if playing:
            single, reward, terminated, truncated, _ = env.step(row[3])
            assert (single == obs[3]).all()
            assert (reward, terminated, terminated or truncated) == (games.results[3], reward != 0, games.over[3])
    assert games.over.all()


@pytest.mark.filterwarnings("error")
def test_passes_gymnasiums_checker():
    env = gymnasium.make(ID).unwrapped
    check_env(env)
    assert env.reset()[0].nonzero()[0].tolist() == [1, 3, 5, 6, 19]


def test_bad_arguments_are_named():
    with pytest.raises(UserError, match="difficulty=0"):
        gymnasium.make(ID, difficulty=0)
    with pytest.raises(ValueError, match="from 0 to 9"):
        Games(1).step([10])
