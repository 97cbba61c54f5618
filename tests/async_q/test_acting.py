"""What an actor sees, does and reports."""

import functools

import numpy as np
import pytest
from gymnasium import spaces

from tests.async_q import tasks
from tests.envs.test_atari import Scripted
from tests.helpers import settled
from tfdist.async_q import environment
from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.legacy.console import Reporter
from tfdist.async_q.trainer import AsyncQ
from tfdist.async_q.worker import exploration_at, learning_rate_at
from tfdist.errors import UserError
from tfdist.rl.collector import Collector
from tfdist.rl.distributions import epsilon_greedy
from tfdist.rl.environments.base import EnvList
from tfdist.rl.trajectory import Decision
from tfdist.settings import Sources
from tfdist.training import startup

RGB = np.full((30, 40, 3), (200, 72, 72), np.uint8)  # Its grey is 99.
SCREEN = spaces.Box(0, 255, RGB.shape, np.uint8)


def game_of(**kwargs):
    name = tasks.register("Seen-v0", tasks.Constant, **kwargs)
    config = AsyncQConfig(env_name=name, screen_height=24, screen_width=20, history_length=1)
    return environment.make_environment(config, training=True)


@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (SCREEN, RGB),
        (spaces.Box(0, 255, (3, 30, 40), np.uint8), RGB.transpose(2, 0, 1)),
        (spaces.Box(0, 255, (30, 40), np.uint8), np.full((30, 40), 99, np.uint8)),
        (spaces.Box(0, 1, RGB.shape), RGB / 255),
        (
            spaces.Dict(automap=SCREEN, health=spaces.Discrete(2), screen=SCREEN),
            {"automap": 0 * RGB, "health": 1, "screen": RGB},
        ),
    ],
)
def test_images_become_small_grey_frames(space, observation):
    frame, _ = game_of(space=space, observation=observation).reset()
    np.testing.assert_array_equal(frame, np.full((24, 20, 1), 99, np.uint8), strict=True)


@pytest.mark.parametrize(
    ("space", "observation", "expected"),
    [
        (spaces.Box(-9, 9, (2,), np.float64), [1.5, -2], [1.5, -2]),
        (spaces.Box(0, 255, (2,), np.uint8), [255, 51], [1, 0.2]),
        (spaces.Box(0, 1, (2, 2), np.uint8), [[1, 0], [0, 1]], [1, 0, 0, 1]),
        (spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)]), (2, 0), [0, 0, 1, 1, 0]),
    ],
)
def test_everything_else_becomes_a_vector(space, observation, expected):
    frame, _ = game_of(space=space, observation=observation).reset()
    np.testing.assert_array_equal(frame, np.array(expected, np.float32)[:, None], strict=True)


def test_actions_need_not_be_numbered_from_zero():
    game = game_of(actions=spaces.Discrete(2, start=5))
    game.reset()
    assert [game.step(action)[1] for action in range(game.action_space.n)] == [1, 1]


def test_spaces_that_cannot_work_are_named():
    with pytest.raises(UserError, match=r"discrete actions.*Box.*tfdist ppo"):
        game_of(actions=spaces.Box(-1, 1))
    with pytest.raises(UserError, match="no fixed size"):
        game_of(space=spaces.Sequence(spaces.Discrete(2)))


@pytest.mark.parametrize(
    ("flags", "frame_shape", "history_length", "random_start", "bounds"),
    [
        ({"env_name": "Pong-v0"}, (84, 84), 4, 30, (-1, 1)),
        ({"env_name": "Pong-v0", "clip_rewards": False}, (84, 84), 4, 30, (None, None)),
        ({"env_name": "ALE/Backgammon-v5"}, (84, 84), 4, 0, (-1, 1)),  # Its first action is FIRE.
        ({"env_name": "Pong-ram-v0"}, (128,), 1, 30, (-1, 1)),
        ({"env_name": "CartPole-v1"}, (4,), 1, 0, (None, None)),
        ({"env_name": "CartPole-v1", "history_length": 4, "max_reward": 5.0}, (4,), 4, 0, (None, 5)),
    ],
)
def test_defaults_suit_the_environment(flags, frame_shape, history_length, random_start, bounds):
    config = settled(AsyncQ, **flags)
    assert config.state_shape == (*frame_shape, history_length)
    assert (config.random_start, (config.min_reward, config.max_reward)) == (random_start, bounds)


def test_a_stored_run_keeps_its_clipping_and_its_defects():
    stored = AsyncQConfig(env_name="CartPole-v1", corrected=False).as_dict()
    config = startup.settle(AsyncQ, Sources(AsyncQConfig).over(stored, same_run=True), None)
    assert (config.min_reward, config.max_reward, config.corrected) == (-1, 1, False)


def play_scripted(corrected):
    """Two lives of ten steps, each worth 2, and a first step of the next game."""
    name = tasks.register("Scripted-v0", Scripted)
    config = AsyncQConfig(env_name=name, history_length=3, random_start=0, corrected=corrected)
    envs = EnvList([environment.make_environment(config, training=True)], seeds=[0])
    rollout = Collector(envs, lambda _: Decision(np.ones(1, int))).collect(21)
    return rollout, rollout.observations[:, 0].argmax(axis=1).tolist(), Reporter(1, corrected).count(rollout, 0, 0)


def test_the_originals_stack_slides_across_episodes_and_its_report_counts_lives():
    rollout, times, report = play_scripted(corrected=False)
    assert [times[0], *times[20:]] == [[0, 0, 0], [18, 19, 20], [19, 20, 1]]
    assert (rollout.rewards[8:10, 0].tolist(), rollout.terminated[8:10, 0].tolist()) == ([2, 1], [False, True])
    assert (report.actions[8:10], report.reward, report.returns) == ([1, 0], 38, [18, 18])
    assert [episode[:2] for episode in rollout.episodes] == [(40, 20)]


def test_the_corrected_stack_is_refilled_and_its_report_counts_games():
    _, times, report = play_scripted(corrected=True)
    assert times[19:] == [[17, 18, 19], [0, 0, 0], [0, 0, 1]]
    assert (set(report.actions), report.reward, report.returns) == ({1}, 42, [40])


def test_each_row_explores_at_its_own_rate():
    q = np.tile([0, 5, 5, 1], (4000, 1))
    actions = epsilon_greedy(q, np.tile([0, 0.4], 2000), np.random.default_rng(0))
    assert set(actions[::2]) == {1}
    assert np.bincount(actions[1::2]) / 2000 == pytest.approx([0.1, 0.7, 0.1, 0.1], abs=0.03)


def test_schedules_by_hand():
    config, floors = AsyncQConfig(), np.array([0.1, 0.5])
    for step, expected in [(0, [1, 1]), (32, [1, 1]), (2_000_032, [0.55, 0.75]), (9_000_000, [0.1, 0.5])]:
        assert exploration_at(step, config.ep_start, floors, config.learn_start, config.ep_end_t) == pytest.approx(
            expected, abs=1e-12
        )
    rate = functools.partial(learning_rate_at, start=config.learning_rate, last_step=config.max_step)
    assert rate(1) == pytest.approx(0.0007, rel=1e-12)
    assert rate(60_000_001) == pytest.approx(0.000175, rel=1e-12)
    assert rate(80_000_100) == 0
