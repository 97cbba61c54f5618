"""The replay across trajectories, its frames and its priorities."""

import dataclasses

import gymnasium
import numpy as np
import pytest

from tests.rl.test_replay import Counter, collector, every_transition, transitions
from tfdist.envs.preprocessing.wrapper import FrameStack
from tfdist.rl.collector import Collector
from tfdist.rl.environments.base import EnvList
from tfdist.rl.replay import Packer, Replay
from tfdist.rl.trajectory import Decision

NUMBER = np.dtype((np.float32, (1,)))


def test_returns_run_on_through_trajectories_of_one_step_from_two_actors():
    replay, actors = Replay(99, n_step=3, discount=0.5), [collector(Counter()), collector(Counter(20), Counter(40))]
    for _ in range(7):
        for index, actor in enumerate(actors):
            replay.add(actor.collect(1), source=index)
    whole = collector(Counter(), Counter(20), Counter(40)).collect(7)
    assert every_transition(replay) == transitions(whole, 3, 0.5)
    assert [21, 1, 22 + 23 / 2 + 24 / 4, 0.125, 24] in every_transition(replay)


def test_a_return_crosses_neither_a_lost_trajectory_nor_a_gap():
    replay, source, packer = Replay(99, 9, 1.0, observation=NUMBER), collector(Counter(10)), Packer()
    first, lost, last = (source.collect(steps) for steps in (2, 1, 3))
    last = dataclasses.replace(last, valid=np.array([[True], [False], [True]]))
    for steps in [packer(trajectory) for trajectory in (first, lost, last)][::2]:
        replay.extend(steps)
    assert every_transition(replay) == [
        [11, 1, 12 + 13, 1, 13],
        [12, 0, 13, 1, 13],
        [14, 0, 15, 1, 15],
        [16, 0, 17, 1, 17],
    ]


class Film(gymnasium.Env):
    """Shows the number of its step in every pixel, beside a pattern. A time limit ends each episode."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length, channels=1):
        self.length, self.number = length, 0
        self.observation_space = gymnasium.spaces.Box(0, 255, (64, 64, channels), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.time = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.number, self.time = self.number + 1, self.time + 1
        frame = np.random.default_rng(self.number).integers(256, size=self.observation_space.shape, dtype=np.uint8)
        return frame, float(self.number), False, self.time == self.length, {}


@pytest.mark.parametrize(("length", "channels", "least"), [(40, 1, 200), (40, 3, 200), (1, 1, 100)])
@pytest.mark.parametrize("exponent", [0, 0.5])
def test_stacks_come_back_whole_although_each_frame_is_stored_once(length, channels, least, exponent):
    replay, truth = Replay(200, stack=4, priority_exponent=exponent), {}
    source = Collector(EnvList([FrameStack(Film(length, channels), 4)], [0]), lambda _: Decision(np.zeros(1, int)))
    for steps in [1] * 300 + [250, 7]:
        replay.add(trajectory := source.collect(steps), source=0)
        pairs = zip(trajectory.observations[:-1, 0], trajectory.next_observations()[:, 0], strict=True)
        truth |= dict(zip(trajectory.rewards[:, 0], pairs, strict=True))
    assert least <= len(replay) <= 200
    batch = replay.sample(600, np.random.default_rng(0))
    assert set(batch["rewards"]) <= set(list(truth)[-len(replay) :])
    assert np.array_equal(batch["observations"], [truth[reward][0] for reward in batch["rewards"]])
    assert np.array_equal(batch["next_observations"], [truth[reward][1] for reward in batch["rewards"]])


def test_a_million_atari_steps_need_under_8_gb():
    assert 84 * 84 * 10**6 < Replay.bytes_needed(10**6, 84 * 84 * 4, stack=4, action_bytes=4) < 8e9


def test_priorities_set_the_chances_and_the_weights():
    replay, source, rng = Replay(3, priority_exponent=0.5), collector(Counter(10)), np.random.default_rng(0)
    replay.add(source.collect(3))
    batch = replay.sample(99, rng)
    replay.prioritise(batch["places"], np.array([-1, 4, 16])[batch["observations"][:, 0].astype(int) - 11])
    for chances, weights in [([1, 2, 4], [1, 1 / 2, 1 / 4]), ([2, 4, 4], [1, 1 / 2, 1 / 2])]:
        batch = replay.sample(9000, rng, correction=1.0)
        _, firsts, counts = np.unique(batch["observations"], return_index=True, return_counts=True)
        assert counts / 9000 == pytest.approx(np.divide(chances, sum(chances)), abs=0.02)
        assert batch["weights"][firsts] / batch["weights"].max() == pytest.approx(weights, rel=1e-4)
        assert batch["weights"].mean() == pytest.approx(1)
        replay.add(source.collect(1))  # It replaces the oldest, and gets the top priority.


@pytest.mark.parametrize(("capacity", "n_step", "discount"), [(99, 1, 0.9), (99, 3, 0.5), (4, 2, 1.0)])
def test_exported_steps_serve_a_replay_with_other_settings(capacity, n_step, discount):
    saved, trajectory = Replay(99), collector(Counter(), Counter(20)).collect(7)
    saved.add(trajectory)
    restored, direct = (Replay(capacity, n_step, discount, observation=NUMBER) for _ in range(2))
    direct.add(trajectory)
    for first in (0, 5, 10):
        steps = saved.export(first, first + 5)
        assert not restored.fault_in(steps, np.dtype(int), choices=0)
        restored.extend(steps)
    assert every_transition(restored) == every_transition(direct)
    assert "frames" in restored.fault_in(steps | {"frames": steps["frames"][:1]}, np.dtype(int), choices=0)
    assert "shapes" in restored.fault_in(steps | {"rewards": steps["rewards"][:1]}, np.dtype(int), choices=0)
