"""The replay, and the worker that fills it and makes rollouts."""

import collections
import contextlib
import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unreal.fixtures import gym_config
from tfdist.cluster.replica import Replica
from tfdist.cluster.worker import WorkerContext
from tfdist.errors import UserError
from tfdist.rl.distributions import sample
from tfdist.rl.learner import Learner
from tfdist.unreal.environment import OBSERVATION
from tfdist.unreal.experience import AuxiliaryReplay, Rollout
from tfdist.unreal.trainer import Unreal
from tfdist.unreal.worker import GROUP, UnrealWorker


def numbered(*observations, **endings):
    """A rollout, from the one value of each frame with the action and the reward that led to it."""
    return Rollout(np.array(list(observations), OBSERVATION), **endings)


def replay_of(count, capacity, terminals=(), rewards=None):
    """Record k has frame k, and action k % 4. They are added in rollouts of up to three steps."""
    replay, rewards, first = AuxiliaryReplay(capacity, 4, pixel_changes=True), rewards or {}, 0
    for last in range(count):
        if last in terminals or last in (first + 2, count - 1):
            seen = [(k, (k - 1) % 4, rewards.get(k - 1, 0.0)) for k in range(first, last + 2)]
            replay.add(numbered(*seen, terminated=last in terminals))
            first = last + 1
    return replay


def numbers(frames):
    return frames[:, 0, 0, 0].tolist()


def test_frames_are_rounded_to_bytes_and_rewards_clipped():
    replay = AuxiliaryReplay(5, 4, pixel_changes=True)
    for _ in range(5):
        replay.add(numbered((6.6, 2, -7.0), (57.6, 3, 4.0)))
    rng = np.random.default_rng(0)
    values = replay.segment(rng, 2, pixel_changes=False, corrected=False)
    assert values.frames.dtype == np.uint8
    assert numbers(values.frames) == [7, 7, 7]
    assert values.action_reward[0].tolist() == [0, 0, 1, 0, -1]
    assert (values.actions.tolist(), values.rewards.tolist()) == ([3, 3], [1, 1])
    np.testing.assert_allclose(replay.segment(rng, 2, pixel_changes=True, corrected=False).rewards, 0.2, rtol=1e-5)


def test_sequences_start_anywhere_in_the_originals_range():
    replay, rng = replay_of(17, capacity=10), np.random.default_rng(0)
    starts = {replay.segment(rng, 3, pixel_changes=False, corrected=False).frames[0, 0, 0, 0] for _ in range(200)}
    assert starts == {7, 8, 9, 10, 11}


def test_a_terminal_after_a_terminal_is_dropped():
    assert len(replay_of(5, capacity=10, terminals={1, 2, 3})) == 3


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.integers(12, 30), st.sets(st.integers(0, 14)), st.booleans())
def test_a_sequence_stays_in_one_episode(count, halves, corrected):
    terminals = {2 * half for half in halves}
    replay, rng = replay_of(count, 12, terminals), np.random.default_rng(count)
    for _ in range(10):
        drawn = replay.segment(rng, 4, pixel_changes=False, corrected=corrected)
        first, length = numbers(drawn.frames)[0], int(drawn.length)
        assert count - 12 <= first and 1 <= length <= 4
        assert numbers(drawn.frames) == list(range(first, first + 5))
        assert drawn.actions.tolist() == [k % 4 for k in range(first, first + 4)]
        ends = [k - first for k in range(first, first + length) if k in terminals]
        assert ends == ([length - 1] if drawn.terminal else [])
        if not corrected:
            assert not drawn.terminal and (length == 4 or first + length in terminals)
        elif not drawn.terminal:
            assert length == 4


def test_reward_samples_are_balanced_and_stop_short_of_the_action():
    replay, rng = replay_of(20, 20, rewards={1: 1.0, 8: 3.0, 15: -0.5}), np.random.default_rng(0)
    drawn = [replay.reward_sample(rng, corrected=False) for _ in range(400)]
    assert 160 < collections.Counter(int(label) for _, label in drawn)[0] < 240
    assert {(*numbers(frames), int(label)) for frames, label in drawn if label} == {(5, 6, 7, 1), (12, 13, 14, 2)}


def test_corrected_reward_samples_end_at_the_action_and_stay_in_one_episode():
    replay, rng = replay_of(20, 20, terminals={6, 14}, rewards={6: 1, 8: 1, 15: 1}), np.random.default_rng(0)
    drawn = [replay.reward_sample(rng, corrected=True) for _ in range(100)]
    assert {tuple(numbers(frames)) for frames, label in drawn if label} == {(4, 5, 6), (7, 7, 8), (15, 15, 15)}


def test_reward_samples_of_one_kind():
    assert replay_of(6, 6).reward_sample(np.random.default_rng(0), corrected=False).label == 0


@pytest.mark.parametrize(
    ("corrected", "rewards", "inputs"), [(False, [5, -3, 0], [2, 5, -1, 0]), (True, [1, -1, 0], [1, 1, -1, 0])]
)
def test_rollout_rewards(corrected, rewards, inputs):
    rollout = numbered((0, 0, 2.0), (1, 3, 5.0), (2, 1, -3.0)).segment(3, 4, corrected)
    assert (rollout.length, rollout.actions.tolist(), numbers(rollout.frames)) == (2, [3, 1, 0], [0, 1, 2, 0])
    assert (rollout.rewards.tolist(), rollout.action_reward[:, -1].tolist()) == (rewards, inputs)


def test_sampling_follows_the_probabilities():
    rng = np.random.default_rng(0)
    counts = np.bincount(sample(np.float32([[0.2, 0, 0.8, 0]] * 2000), rng.random(2000)), minlength=4)
    assert counts[1] == counts[3] == 0 and 340 < counts[0] < 460


@contextlib.contextmanager
def lone_worker(name, **flags):
    """A worker with one actor, and the batches that it gives its learner. Nothing is learnt, which spares compiling."""
    config = gym_config(name, num_actions=4, parallel_size=1, exchange_period=1, local_t_max=5, **flags)
    (group,), batches = Unreal.groups(config), []
    with mock.patch.multiple(Learner, gradients=lambda _, inputs: batches.append(inputs[1]), apply=lambda *_, **__: {}):
        worker = UnrealWorker(config, WorkerContext(0, 1, {GROUP: Replica(group)}, np.random.default_rng(0)))
        batches.clear()
        yield worker, batches


@pytest.mark.parametrize(
    ("corrected", "length", "terminal"),
    [(False, 20, (True, False)), (True, 20, (False, False)), (True, 3, (True, True))],
)
def test_a_time_limit_is_an_ending_unless_corrected(corrected, length, terminal):
    limit = json.dumps({"max_episode_steps": 3, "length": length})
    with lone_worker("Beacon", env_kwargs=limit, corrected=corrected, experience_history_size=12) as (worker, batches):
        assert [worker.train(0)["steps"] for _ in range(2)] == [0, 3]
    (batch,) = batches
    assert (batch.rollout.length, batch.rollout.terminal, batch.value_replay.terminal) == (3, *terminal)


def test_a_worker_fills_its_replay_and_then_rolls_out_to_the_end_of_an_episode():
    with lone_worker("Jackpot", experience_history_size=10, corrected=False) as (worker, batches):
        filling, _, ending, _ = (worker.train(0) for _ in range(4))
    assert (filling["filled"], filling["steps"], filling["episodes"]) == (1, 0, [])
    assert [(batch.rollout.length, batch.rollout.terminal) for batch in batches] == [(5, False), (2, True), (5, False)]
    assert [np.any(batch.state) for batch in batches] == [False, True, False]
    ((_, score, length, _),) = ending["episodes"]
    assert length == 7 and score == sum(batch.rollout.rewards.sum() for batch in batches[:2]) > 1
    assert batches[2].rollout.action_reward[0].tolist() == [1, 0, 0, 0, 0]


def test_a_replay_that_can_never_fill_is_an_error():
    with lone_worker("Instant", experience_history_size=30) as (worker, _):
        assert worker.train(0)["dropped"] == 999
        with pytest.raises(UserError, match="ends at its first step"):
            worker.train(0)
