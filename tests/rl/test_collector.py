"""The collector and its trajectories, on clocks whose every step can be worked by hand."""

import math

import gymnasium
import numpy as np
import pytest

from tests.ppo.toys import Clock, toy
from tfdist import UserError, rl


def clocks(*kwargs):
    envs = [gymnasium.make(toy("Clock"), disable_env_checker=True, **each) for each in kwargs]
    return rl.EnvList(envs, [0] * len(envs))


def counting(seen):
    """Its memory counts its calls since the episode began."""
    return rl.Decision(np.zeros(len(seen.rows), int), {"row": seen.rows + 10}, seen.state + 1)


def columns(array):
    return array.reshape(array.shape[:2]).T.tolist()


def test_rows_run_on_through_endings_and_time_limits_and_from_call_to_call():
    envs = clocks({"ends_at": 2}, {"max_episode_steps": 3}, {"ends_at": 2, "max_episode_steps": 2})
    collector = rl.Collector(envs, counting, state_size=1)
    steps = collector.collect(4)
    assert columns(steps.observations) == columns(steps.states) == [[0, 1, 0, 1, 0], [0, 1, 2, 0, 1], [0, 1, 0, 1, 0]]
    assert columns(steps.terminated) == [[0, 1, 0, 1], [0, 0, 0, 0], [0, 1, 0, 1]]
    assert columns(steps.truncated) == [[0, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]]
    assert columns(steps.next_observations())[1] == [1, 2, 3, 1]
    assert (steps.finals.state.tolist(), steps.finals.rows.tolist()) == ([[3]], [1])
    assert [episode.length for episode in steps.episodes] == [2, 2, 3, 2, 2]
    assert steps.valid.all() and steps.masks is None and steps.next_masks() is None

    later = collector.collect(1, rows=[1])
    assert columns(later.observations) == columns(later.states) == [[1, 2]]
    assert collector.observe().observations.tolist() == [[0], [2], [0]]


@pytest.mark.parametrize(("fixed_batch", "asked"), [(False, [10, 0, 0]), (True, [10, 10, 10])])
def test_rows_that_stop_at_their_end_keep_their_last_observation_until_a_reset(fixed_batch, asked):
    collector = rl.Collector(clocks({"ends_at": 1}, {"max_episode_steps": 3}), counting, 1, fixed_batch)
    steps = collector.collect(10**9, until_end=True)
    assert (len(steps), steps.lengths.tolist(), steps.episodes) == (3, [1, 3], [])
    assert columns(steps.observations) == [[0, 1, 1, 1], [0, 1, 2, 3]]
    assert columns(steps.rewards) == columns(steps.valid) == [[1, 0, 0], [1, 1, 1]]
    assert columns(steps.ends) == [[1, 0, 0], [0, 0, 1]]
    assert columns(steps.outputs["row"]) == [asked, [11] * 3]
    assert [episode[:2] for episode in collector.reset([1])] == [(3, 3)]
    assert collector.observe([1]).state.tolist() == [[0]]


class LastMask(Clock):
    """Has a mask only at time 2."""

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"action_mask": [0, 1]} if self._time == 2 else {}


def test_a_mask_at_a_time_limit_is_kept_for_the_bootstrap():
    envs = [gymnasium.wrappers.TimeLimit(env, 2) for env in (Clock(), LastMask())]
    steps = rl.Collector(rl.EnvList(envs, [0, 0]), counting, 1).collect(2)
    assert steps.masks is None
    assert steps.next_masks().tolist() == [[[1, 1], [1, 1]], [[1, 1], [0, 1]]]


def test_a_nan_is_refused_unless_the_episode_has_terminated_on_it():
    def collect(**kwargs):
        envs = clocks({"tick": math.nan, **kwargs})
        envs.set_attr("env_name", "The clock")
        return rl.Collector(envs, counting, 1).collect(2, until_end=True)

    assert len(collect(ends_at=1)) == 1
    with pytest.raises(UserError, match="The clock gave an observation that is NaN"):
        collect(ends_at=2)


def test_an_attribute_reaches_every_simulator_through_its_wrappers():
    envs = clocks({}, {})
    envs.set_attr("_reward", 7.0)
    assert rl.Collector(envs, counting, 1).collect(1).rewards.tolist() == [[7, 7]]


def test_evaluation_plays_games_longer_than_one_piece_with_the_memory_carried_along():
    memories = []

    def policy(seen):
        memories.append(seen.state.item())
        return counting(seen)

    result = rl.evaluate(rl.make_env(toy("Clock"), defaults={"ends_at": 130}), policy, 2, state_size=1)
    assert result == {"return": 130, "return_std": 0, "length": 130, "cut_off": 0}
    assert memories == [*range(130)] * 2
