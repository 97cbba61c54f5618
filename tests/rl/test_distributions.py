"""Distributions over actions, on numbers that can be worked by hand."""

import json
import math

import numpy as np
import pytest
import tensorflow as tf

from tests.ppo.toys import settings, toy
from tfdist.ppo.config import PPOConfig
from tfdist.rl import distributions
from tfdist.rl.actor_critic.network import ActorCritic


def distribution_of(config):
    return ActorCritic(config).distribution


def distribution(actions):
    return distribution_of(settings(toy("Anything"), env_kwargs=json.dumps({"actions": actions})))


def test_independent_choices():
    choices = distribution("multi_discrete")
    probs = [1 / 4, 3 / 4, 1 / 2, 1 / 4, 1 / 4]
    head = np.log(np.float32([probs]))
    assert choices.log_prob(tf.constant(head), tf.constant([[1, 2]])).numpy() == pytest.approx([math.log(3 / 16)])
    assert choices.entropy(tf.constant(head)).numpy() == pytest.approx([-sum(p * math.log(p) for p in probs)])
    assert choices.for_env(choices.choose(head, None)).tolist() == [[[1, 5]]]
    assert choices.serve(tf.constant(head))["actions"].numpy().tolist() == [[[1, 5]]]
    drawn = choices.choose(head.repeat(10_000, axis=0), np.random.default_rng(0))
    assert np.concatenate([np.bincount(column) for column in drawn.T]) / 10_000 == pytest.approx(probs, abs=0.015)


def test_normals_are_scaled_to_two_bounds_and_clipped_to_any():
    normals = distribution("box")  # 0 to 10, unbounded, and from 1 upwards.
    head = np.float32([[0.5, -30, 0, math.log(2), 0, 0]])
    log_prob = normals.log_prob(tf.constant(head), tf.constant([[2.5, -30, 2]]))
    assert log_prob.numpy() == pytest.approx([-0.5 - 2 - math.log(2) - 1.5 * math.log(math.tau)])
    assert normals.entropy(tf.constant(head)).numpy() == pytest.approx(
        [math.log(2) + 1.5 * math.log(math.tau * math.e)]
    )
    assert normals.for_env(np.float32([[0.5, -30, 0], [3, 1, 7]])).tolist() == [[7.5, -30, 2], [10, 1, 9]]
    assert normals.for_env(np.float32([[0, 0, -3]])).tolist() == [[5, 0, 1]]
    served = {name: value.numpy()[0].tolist() for name, value in normals.serve(tf.constant(head)).items()}
    assert served == {"actions": [7.5, -30, 2], "mean": [7.5, -30, 2], "std": pytest.approx([10, 1, 1])}
    drawn = normals.choose(head.repeat(10_000, axis=0), np.random.default_rng(0))
    assert [*drawn.mean(axis=0), *drawn.std(axis=0)] == pytest.approx([0.5, -30, 0, 2, 1, 1], abs=0.05)


@pytest.mark.parametrize(
    ("bounds", "unshifted", "start"),
    [((10, None), False, 11), ((None, -10), False, -11), ((-1000, None), False, 0), ((-0.5, None), True, 0)],
)
def test_an_action_with_one_bound_starts_inside_it(bounds, unshifted, start):
    config = PPOConfig(
        observation_shape=(1,), discrete=False, action_bounds=(bounds,), start_inside_bounds=not unshifted
    )
    assert distribution_of(config).for_env(np.zeros((1, 1))).tolist() == [start]


def test_rounding_never_lets_a_masked_action_through():
    assert distributions.sample(np.float32([[0.5, 0.4999999, 0]]), np.array([1 - 1e-12])).tolist() == [1]
