"""The replay's n-step transitions, on numbers worked by hand."""

import gymnasium
import numpy as np
import pytest

from tfdist.rl.collector import Collector, Decision
from tfdist.rl.environments.base import EnvList
from tfdist.rl.replay import Replay


class Counter(gymnasium.Env):
    """Observes and pays a number that counts up: 1, 2, a termination at 3; 4, 5, a time limit at 6; 7, 8, 9, ..."""

    observation_space, action_space = gymnasium.spaces.Box(0, 999, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, number=0, masks=None, last=3):
        self.number, self.masks, self.last = number, masks or {}, last

    def reset(self, *, seed=None, options=None):
        observation, *_, info = self.step(0)
        return observation, info

    def step(self, action):
        self.number += 1
        info = {"action_mask": self.masks[self.number]} if self.number in self.masks else {}
        observation = np.float32([self.last if self.number == 3 else self.number])
        return observation, float(self.number), self.number == 3, self.number == 6, info


def collector(*envs):
    """Its action is 1 after an odd number."""
    return Collector(EnvList(envs, [0] * len(envs)), lambda seen: Decision(seen.observations[:, 0].astype(int) % 2))


def every_transition(replay):
    return np.unique(table(replay.sample(500, np.random.default_rng(0))), axis=0).tolist()


def transitions(trajectory, n_step, discount):
    replay = Replay(99, n_step, discount)
    replay.add(trajectory)
    return every_transition(replay)


def table(transitions, names=("observations", "actions", "rewards", "discounts", "next_observations")):
    return np.column_stack([transitions[name] for name in names]).tolist()


@pytest.mark.parametrize(
    ("n_step", "from_1", "from_4", "from_7"),
    [
        (1, [2, 0.5, 2], [5, 0.5, 5], [8, 0.5, 8]),
        (2, [2 + 3 / 2, 0, 0], [5 + 6 / 2, 0.25, 6], [8 + 9 / 2, 0.25, 9]),
        (9, [2 + 3 / 2, 0, 0], [5 + 6 / 2, 0.25, 6], [8 + 9 / 2 + 10 / 4, 0.125, 10]),
    ],
)
def test_a_transition_stops_at_a_termination_a_time_limit_and_the_trajectorys_end(n_step, from_1, from_4, from_7):
    assert transitions(collector(Counter()).collect(7), n_step, discount=0.5) == [
        [1, 1, *from_1],
        [2, 0, 3, 0, 0],
        [4, 0, *from_4],
        [5, 1, 6, 0.5, 6],
        [7, 1, *from_7],
        [8, 0, *([9, 0.5, 9] if n_step == 1 else [9 + 10 / 2, 0.25, 10])],
        [9, 1, 10, 0.5, 10],
    ]


def test_rows_do_not_mix_and_a_row_that_has_stopped_gives_no_more_and_no_nan():
    trajectory = collector(Counter(1, last=np.nan), Counter(3), Counter(10)).collect(3, until_end=True)
    assert transitions(trajectory, 2, discount=1) == [
        [2, 0, 3, 0, 0],
        [4, 0, 5 + 6, 1, 6],
        [5, 1, 6, 1, 6],
        [11, 1, 12 + 13, 1, 13],
        [12, 0, 13 + 14, 1, 14],
        [13, 1, 14, 1, 14],
    ]


@pytest.mark.parametrize("sizes", [[3, 3, 1], [7], [1, 6]])
def test_it_samples_the_newest_transitions_uniformly(sizes):
    replay, source, lengths = Replay(capacity=4), collector(Counter(10)), []
    for size in sizes:
        replay.add(source.collect(size))
        lengths.append(len(replay))
    assert lengths == np.minimum(np.cumsum(sizes), 4).tolist()
    batch = replay.sample(4000, np.random.default_rng(0))
    numbers, counts = np.unique(batch["observations"], return_counts=True)
    assert numbers.tolist() == [14, 15, 16, 17] and counts == pytest.approx(1000, rel=0.1)
    np.testing.assert_array_equal(batch["rewards"], batch["observations"][:, 0] + 1)


def test_masks_follow_their_observations_and_a_step_without_one_allows_everything():
    replay, source = Replay(capacity=9), collector(Counter(masks={4: [0, 1], 5: [1, 0], 6: [0, 1]}))
    for size in (1, 3, 1):
        replay.add(source.collect(size))
    rows = table(replay.sample(99, np.random.default_rng(0)), ("observations", "masks", "next_masks"))
    assert np.unique(rows, axis=0).tolist() == [
        [1, 1, 1, 1, 1],
        [2, 1, 1, 1, 1],
        [4, 0, 1, 1, 0],
        [5, 1, 0, 0, 1],
        [7, 1, 1, 1, 1],
    ]


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="at least 1"):
        Replay(capacity=10, n_step=0)
    with pytest.raises(ValueError, match="empty"):
        Replay(capacity=10).sample(1, np.random.default_rng(0))
