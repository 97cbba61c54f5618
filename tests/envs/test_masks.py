"""Masks count wherever they come from, in every trainer, and in `act` and exports."""

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from tests.envs import own
from tests.envs.helpers import collect
from tests.helpers import metrics, tfdist
from tfdist import UserError, load_model
from tfdist.envs.factory import make_env
from tfdist.envs.settings import EnvSettings
from tfdist.envs.wrappers import masks
from tfdist.envs.wrappers.game_rules import GameRules, numbered_actions
from tfdist.rl.collector import Collector
from tfdist.rl.distributions import epsilon_greedy
from tfdist.rl.environments.base import EnvList, TrackedEnv
from tfdist.rl.trajectory import Decision
from tfdist.unreal import losses
from tfdist.unreal.experience import Segment


def cards(source, **settings):
    return make_env("tests.envs.own:Cards", EnvSettings(**settings), defaults={"source": source})


def exported_act(run_dir):
    tfdist("export", run_dir, run_dir / "exported")
    return tf.saved_model.load(str(run_dir / "exported")).signatures["act"]


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(3, start=-1), np.int8([0, 1, 1])),
        (spaces.Discrete(3, start=-1), np.int8([0, 0, 0])),
        (spaces.MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([0, 0, 0]))),
        (
            spaces.MultiDiscrete([[2, 3], [1, 2]]),
            ((np.int8([1, 1]), np.int8([0, 1, 0])), (np.int8([1]), np.int8([0, 0]))),
        ),
        (spaces.MultiBinary(3), np.int8([0, 1, 2])),
        (spaces.MultiBinary([2, 2]), np.int8([[2, 0], [1, 1]])),
    ],
)
def test_a_mask_allows_what_gymnasium_samples_with_it(space, mask):
    space.seed(0)
    choices = masks.choices_of(space)
    drawn = np.array([np.ravel(space.sample(mask) - getattr(space, "start", 0)) for _ in range(50)])
    expected = np.concatenate([np.isin(range(count), column) for count, column in zip(choices, drawn.T, strict=True)])
    assert masks.checked(mask, choices, isinstance(space, spaces.MultiBinary)).tolist() == expected.tolist()


@pytest.mark.parametrize("mask", [np.int8([0, 1, 3]), np.array([True, True, False]), [[1], [0, "a"]], None])
def test_what_is_no_mask_of_bits_is_refused(mask):
    with pytest.raises(UserError, match="action mask"):
        masks.checked(mask, [2, 2, 2], bits=True)


@pytest.mark.parametrize(
    ("source", "wrappers"),
    [("info", ()), ("method", ()), ("observation", ()), ("observation", ("gymnasium.wrappers:FlattenObservation",))],
)
def test_an_actor_finds_the_mask_unless_told_not_to(source, wrappers):
    actor = TrackedEnv(cards(source, env_wrappers=wrappers), seed=0)
    for _ in range(10):
        assert actor.allowed.tolist() == actor.env.unwrapped.allowed.astype(bool).tolist()
        actor.step(actor.allowed.argmax() + 1)
    assert TrackedEnv(cards(source, env_wrappers=wrappers, use_action_mask=False), seed=0).allowed is None


def test_a_rollout_has_the_masks_of_late_steps_and_of_a_time_limit():
    envs, rng = EnvList([numbered_actions(cards("late"), "")], [0]), np.random.default_rng(0)
    trajectory = Collector(envs, lambda seen: Decision(epsilon_greedy(np.zeros((1, 5)), 1, rng, seen.masks))).collect(
        11
    )
    assert trajectory.masks.sum(axis=(1, 2)).tolist() == [5] * 6 + [2] * 4 + [5] * 2
    assert trajectory.next_masks().sum(axis=(1, 2)).tolist() == [5] * 5 + [2] * 5 + [5]
    assert envs.mask_sizes == {0, 5}


def test_repeats_and_idle_steps_keep_to_the_mask():
    env = GameRules(numbered_actions(cards("method"), ""), action_repeat=3, random_start=4)
    rollout = collect(env, lambda seen: Decision(seen.masks.argmax(axis=1)), 60)
    assert set(rollout.rewards.ravel()) == {2, 4, 6}


def test_exploration_is_uniform_over_what_is_allowed():
    q, allowed = np.tile([9, 1, 2, 0], (3000, 1)), np.tile([False, True, True, False], (3000, 1))
    actions = epsilon_greedy(q, 0.5, np.random.default_rng(0), allowed)
    assert np.bincount(actions) / 3000 == pytest.approx([0, 0.25, 0.75], abs=0.03)


def test_unreals_policy_and_pixel_control_see_only_what_is_allowed():
    allowed = np.array([[True, True, False], [False, True, True]])
    step = Segment(None, None, np.int32([0]), np.float32([0]), np.int32(1), np.False_, allowed)
    step = step._replace(length=tf.constant(1), terminal=tf.constant(False), allowed=tf.constant(allowed))
    policy, _ = losses.a3c(tf.constant([[0.0, 0, 9], [0, 0, 0]]), tf.zeros(2), step, gamma=1.0, entropy_beta=1.0)
    assert policy.numpy() == pytest.approx(-np.log(2))
    q = tf.reshape([0.0, 0, 0, 9, 2, 1], [2, 1, 1, 3])
    assert losses.pixel_control(q, step._replace(rewards=tf.zeros([1, 1, 1])), gamma=1.0).numpy() == 0.5 * 2**2


@pytest.mark.parametrize(
    ("trainer", "source"),
    [
        ("ppo", "late"),
        ("a3c", "observation"),
        ("one_step_q", "method"),
        ("sarsa", "info"),
        ("pqn", "late"),
        pytest.param("unreal", "observation", marks=pytest.mark.slow),
    ],
)
def test_no_forbidden_action_is_taken_in_training_evaluation_or_act(trainer, source, tmp_path):
    own.train(trainer, tmp_path, "Cards", steps=64, source=source, picture=trainer == "unreal")
    assert metrics(tmp_path)[-1]["episode/return"] == 20
    assert tfdist("evaluate", tmp_path, "--episodes=3", "--json").json()["mean_return"] == 20

    model, env = load_model(tmp_path), own.Cards(source, picture=trainer == "unreal")
    (observation, info), state = env.reset(seed=0), None
    for _ in range(9):
        mask = env.action_masks() if source == "method" else info.get("action_mask")
        action, state = model.act(observation, state, mask, greedy=False)
        observation, *_, info = env.step(action)
    if source != "observation":
        with pytest.raises(UserError, match="trained with action masks"):
            model.act(observation) if source == "late" else model.act(observation, None, None)
    if trainer == "a3c":
        hands = tf.eye(5, dtype=tf.int8)
        actions = exported_act(tmp_path)(observation_view=tf.zeros([5, 1]), observation_action_mask=hands)["action"]
        assert actions.numpy().tolist() == [1, 2, 3, 4, 5]


def test_an_export_takes_a_mask_of_bits_as_the_environment_gives_it(tmp_path):
    own.train("ppo", tmp_path, "Switches", steps=64)
    model, bits = load_model(tmp_path), np.int8([[0, 1, 0], [1, 0, 1], [2, 2, 2]])
    expected = [[0, 1, 0], [1, 0, 1], model.predict([[0]])["actions"][0].tolist()]
    assert [model.act([0], None, mask)[0].tolist() for mask in bits] == expected
    exported = exported_act(tmp_path)(observation=tf.zeros([3, 1]), action_mask=tf.constant(bits))
    assert exported["action"].numpy().tolist() == expected


def test_a_mask_that_a_stack_has_repeated_is_read_from_the_newest_observation():
    env = masks.with_masks_in_info(gymnasium.wrappers.FrameStackObservation(own.Cards("observation"), 3), heeded=True)
    assert env.reset(seed=0)[1]["action_mask"].tolist() == env.unwrapped.allowed.tolist()
