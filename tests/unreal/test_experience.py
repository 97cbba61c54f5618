"""The replay buffer, and the actor that fills it and makes rollouts."""

import collections
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unreal.fixtures import gym_config
from tfdist.errors import UserError
from tfdist.rl.distributions import sample
from tfdist.unreal.environment import Observation, make_environment
from tfdist.unreal.experience import Experience, rollout_sequence
from tfdist.unreal.replay import Replay

UNIFORM = np.full(4, 0.25)
BUSY_STATE = (np.ones(256, np.float32),) * 2


def numbered(number, action=0, reward=0.0):
    return Observation(np.full((84, 84, 3), number, np.float32), action, reward)


def replay_of(count, capacity, terminals=(), rewards=None):
    """Record k has frame k, and action k % 4."""
    replay, rewards = Replay(capacity, 4, pixel_changes=True), rewards or {}
    for k in range(count):
        before = numbered(k, (k - 1) % 4, rewards.get(k - 1, 0.0))
        replay.add(before, numbered(k + 1, k % 4, rewards.get(k, 0.0)), k in terminals)
    return replay


def numbers(frames):
    return frames[:, 0, 0, 0].tolist()


def test_frames_are_rounded_to_bytes_and_rewards_clipped():
    replay = Replay(5, 4, pixel_changes=True)
    for _ in range(5):
        replay.add(numbered(6.6, 2, -7.0), numbered(57.6, 3, 4.0), False)
    rng = np.random.default_rng(0)
    values = replay.sequence(rng, 2, pixel_changes=False, corrected=False)
    assert values.frames.dtype == np.uint8
    assert numbers(values.frames) == [7, 7, 7]
    assert values.action_reward[0].tolist() == [0, 0, 1, 0, -1]
    assert (values.actions.tolist(), values.rewards.tolist()) == ([3, 3], [1, 1])
    np.testing.assert_allclose(replay.sequence(rng, 2, pixel_changes=True, corrected=False).rewards, 0.2, rtol=1e-5)


def test_sequences_start_anywhere_in_the_originals_range():
    replay, rng = replay_of(17, capacity=10), np.random.default_rng(0)
    starts = {replay.sequence(rng, 3, pixel_changes=False, corrected=False).frames[0, 0, 0, 0] for _ in range(200)}
    assert starts == {7, 8, 9, 10, 11}


def test_a_terminal_after_a_terminal_is_dropped():
    assert len(replay_of(5, capacity=10, terminals={1, 2, 3})) == 3


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.integers(12, 30), st.sets(st.integers(0, 14)), st.booleans())
def test_a_sequence_stays_in_one_episode(count, halves, corrected):
    terminals = {2 * half for half in halves}
    replay, rng = replay_of(count, 12, terminals), np.random.default_rng(count)
    for _ in range(10):
        drawn = replay.sequence(rng, 4, pixel_changes=False, corrected=corrected)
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
    seen = [numbered(0, 0, 2.0), numbered(1, 3, 5.0), numbered(2, 1, -3.0)]
    rollout = rollout_sequence(seen, False, 3, 4, corrected)
    assert (rollout.length, rollout.actions.tolist(), numbers(rollout.frames)) == (2, [3, 1, 0], [0, 1, 2, 0])
    assert (rollout.rewards.tolist(), rollout.action_reward[:, -1].tolist()) == (rewards, inputs)


def test_sampling_follows_the_probabilities():
    rng = np.random.default_rng(0)
    counts = np.bincount(sample(np.float32([[0.2, 0, 0.8, 0]] * 2000), rng.random(2000)), minlength=4)
    assert counts[1] == counts[3] == 0 and 340 < counts[0] < 460


def experience_of(name, **flags):
    config = gym_config(name, **flags)
    return Experience(config, make_environment(config), np.random.default_rng(0))


@pytest.mark.parametrize(
    ("corrected", "length", "terminal"),
    [(False, 20, (True, False)), (True, 20, (False, False)), (True, 3, (True, True))],
)
def test_a_time_limit_is_an_ending_unless_corrected(corrected, length, terminal):
    limit = json.dumps({"max_episode_steps": 3, "length": length})
    actor = experience_of("Beacon", env_kwargs=limit, corrected=corrected, local_t_max=5, experience_history_size=12)
    while not actor.ready:
        actor.fill(UNIFORM, BUSY_STATE)
    actor.begin_rollout()
    while actor.rolling:
        actor.act(UNIFORM, BUSY_STATE)
    batch = actor.batch()
    assert (batch.rollout.length, batch.rollout.terminal, batch.value_replay.terminal) == (3, *terminal)


def test_actor_fills_then_rolls_out_to_the_end_of_an_episode():
    actor = experience_of("Jackpot", local_t_max=5, experience_history_size=10, corrected=False)
    for _ in range(10):
        assert not actor.ready
        actor.fill(UNIFORM, BUSY_STATE)
    assert actor.ready and actor.steps == 0
    batches = []
    for _ in range(2):
        actor.begin_rollout()
        while actor.rolling:
            actor.act(UNIFORM, BUSY_STATE)
        batches.append(actor.batch())
    assert [(batch.rollout.length, batch.rollout.terminal) for batch in batches] == [(5, False), (2, True)]
    assert [batch.state[0].any() for batch in batches] == [False, True]
    assert actor.episode.score == sum(batch.rollout.rewards.sum() for batch in batches) > 1
    _, action_reward, c, h = actor.inputs()
    assert action_reward.tolist() == [1, 0, 0, 0, 0] and not c.any() and not h.any()


def test_a_buffer_that_can_never_fill_is_an_error():
    actor = experience_of("Instant", experience_history_size=30)
    with pytest.raises(UserError, match="ends at its first step"):
        for _ in range(2000):
            actor.fill(UNIFORM, BUSY_STATE)
