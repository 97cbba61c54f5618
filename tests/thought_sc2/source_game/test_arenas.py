"""Playing whole games, with a policy whose outputs are known."""

import contextlib

import numpy as np
import pytest

from tests.thought_sc2.source_game.own_games import Corridor
from tfdist.envs.starcraft.settings import STAND_IN
from tfdist.errors import UserError
from tfdist.thought_sc2.source_game.arenas import Series, open_arena
from tfdist.thought_sc2.source_game.config import SourceGameConfig


def uniform(inputs):
    """Its value is the first input."""
    return np.full((len(inputs["obs"]), 15), 1 / 15, np.float32), inputs["obs"][:, 0]


def play(env_name, *series, **settings):
    with contextlib.closing(open_arena(SourceGameConfig(env_name=env_name, **settings))) as arena:
        return arena.play(uniform, series)


def test_a_game_that_is_cut_off_is_a_draw_with_its_final_value():
    (played,) = play("Corridor-v0", Series(12, [0]), add_image=True)
    assert set(played.lengths) == {1, 2, 3}
    assert not played.results.any()
    np.testing.assert_array_equal(played.final_values, played.lengths)
    np.testing.assert_array_equal(played.rewards.sum(axis=0), played.lengths / 2)
    assert played.inputs["obs"][:, played.lengths.argmax(), 0].tolist() == [0, 1, 2]
    assert played.inputs["obs_map"].dtype == np.float16
    assert Corridor.open == 0


def test_max_agent_steps_ends_a_users_game():
    (played,) = play("Corridor-v0", Series(12, [0]), max_agent_steps=2)
    assert played.lengths.max() == 2


@pytest.mark.parametrize("env_name", [STAND_IN, "Corridor-v0"])
def test_a_series_does_not_depend_on_its_company(env_name):
    (alone,) = play(env_name, Series(3, [1]), thread_num=1)
    other, together = play(env_name, Series(4, [2]), Series(3, [1]), thread_num=3)
    np.testing.assert_array_equal(alone.lengths, together.lengths)
    for game, length in enumerate(alone.lengths):
        np.testing.assert_array_equal(alone.actions[:length, game], together.actions[:length, game])
        np.testing.assert_array_equal(alone.inputs["obs"][:length, game], together.inputs["obs"][:length, game])
    assert alone.actions[0].tolist() != other.actions[0, :3].tolist()


def test_an_environments_error_comes_through_and_all_are_closed():
    with pytest.raises(RuntimeError, match="the floor gave way"):
        play("BrokenCorridor-v0", Series(20, [0]))
    assert Corridor.open == 0


@pytest.mark.parametrize(
    ("env_name", "settings", "message"),
    [
        ("CartPole-v1", {}, "has 15 actions"),
        ("Pendulum-v1", {}, "has 15 actions"),
        ("tfdist/ThoughtGame-v0", {"act_space_add": 0}, r"needs obs_add of shape \[4\]"),
        ("Quiz-v0", {"add_image": True}, "needs obs_map"),
        ("Corridor-v0", {"ob_space_add": 3}, r"needs obs_add of shape \[3\]"),
        (STAND_IN, {"act_space_add": 6}, "has 16 actions"),
    ],
)
def test_spaces_that_do_not_fit(env_name, settings, message):
    with pytest.raises(UserError, match=message):
        play(env_name, **settings)
    assert Corridor.open == 0
