"""Playing whole games, with a policy whose outputs are known."""

import contextlib
import threading

import numpy as np
import pytest

from tests.thought_sc2.source_game.own_games import Corridor
from tfdist.envs.starcraft.settings import STAND_IN
from tfdist.envs.wrappers.normalisation import Normalisers
from tfdist.errors import UserError
from tfdist.thought_sc2.rollouts import Series
from tfdist.thought_sc2.source_game.arenas import open_arena
from tfdist.thought_sc2.source_game.config import SourceGameConfig


def uniform(inputs):
    """Its value is the first input."""
    return np.full((len(inputs["obs"]), 15), 1 / 15, np.float32), inputs["obs"][:, 0]


def play(env_name, *series, **settings):
    with contextlib.closing(open_arena(SourceGameConfig(env_name=env_name, **settings), Normalisers())) as arena:
        return arena.play(uniform, series)


def test_a_game_that_is_cut_off_is_a_draw_with_its_final_value():
    games = play("Corridor-v0", Series(12, [0]), add_image=True)
    assert {len(played.trajectory) for played in games} == {1, 2, 3}
    for played in games:
        length, observations = len(played.trajectory), played.trajectory.observations
        assert (played.results.item(), played.final_values.item()) == (0, length)
        assert played.trajectory.rewards.sum() == length / 2
        assert observations["obs"][:, 0, 0].tolist() == list(range(length + 1))
        assert observations["obs_map"].dtype == np.float16
    assert Corridor.open == 0


def test_max_agent_steps_ends_a_users_game():
    assert max(len(played.trajectory) for played in play("Corridor-v0", Series(12, [0]), max_agent_steps=2)) == 2


def moves(batches):
    """Each game's actions and observations."""
    return [
        (trajectory.actions[:length, game].tolist(), trajectory.observations["obs"][:length, game].tolist())
        for trajectory, _ in batches
        for game, length in enumerate(trajectory.lengths)
    ]


@pytest.mark.parametrize("env_name", [STAND_IN, "Corridor-v0"])
def test_a_series_does_not_depend_on_its_company(env_name):
    alone = moves(play(env_name, Series(3, [1]), thread_num=1))
    together = moves(play(env_name, Series(4, [2]), Series(3, [1]), thread_num=3))
    assert alone == together[4:] != together[:3]


@pytest.mark.parametrize("count", [1, 3])
def test_an_environment_stays_on_one_thread_and_the_first_on_the_callers(count):
    Corridor.threads.clear()
    play("Corridor-v0", Series(30, [0]), thread_num=count)
    first, *others = Corridor.threads.values()
    assert first == {threading.current_thread()}
    assert [len(threads) for threads in others] == [1] * (count - 1)
    assert len(first.union(*others)) == count


def test_an_environment_can_have_the_main_thread():
    wrappers = (f"{Corridor.__module__}:needs_main_thread",)
    assert len(play("Quiz-v0", Series(2, [0]), env_wrappers=wrappers, thread_num=1)) == 2
    with pytest.raises(UserError, match="--thread_num=1"):
        play("Quiz-v0", Series(2, [0]), env_wrappers=wrappers, thread_num=2)


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [("nan_reward", "reward that is NaN"), ("nan_input", "that is NaN"), ("short_input", r"of shape \(23,\)")],
)
def test_what_comes_back_is_held_to_the_spaces(wrapper, message):
    with pytest.raises(UserError, match=message):
        play("Quiz-v0", Series(2, [0]), env_wrappers=(f"{Corridor.__module__}:{wrapper}",))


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
