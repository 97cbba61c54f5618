"""Moments, towers and samples, on numbers that can be worked by hand."""

import json
import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.ppo.toys import collector, settings, toy
from tfdist.errors import UserError
from tfdist.nn.compiler import Compiler
from tfdist.ppo.config import PPOConfig
from tfdist.rl.actor_critic.network import ActorCritic
from tfdist.rl.agent import moments
from tfdist.rl.data_parallel import SampleMoments


@given(st.lists(st.integers(1, 50), min_size=1, max_size=5))
def test_moments_merged_in_parts_are_those_of_the_whole(sizes):
    rng = np.random.default_rng(sizes)
    whole = {"observations": rng.normal(100, 3, (sum(sizes), 2)), "returns": rng.normal(-5, 20, sum(sizes))}
    running, count = moments.initial(PPOConfig(observation_shape=(2,))), 0
    for size in sizes:
        running = moments.merged(
            running, count, {name: SampleMoments.of(array[count : count + size]) for name, array in whole.items()}
        )
        count += size
    for name, array in whole.items():
        assert running[f"{name}/mean"] == pytest.approx(array.mean(axis=0), rel=1e-4)
        assert running[f"{name}/variance"] == pytest.approx(array.var(axis=0), rel=1e-3)


def test_the_towers_in_numpy_are_those_in_tensorflow():
    config, rng = settings("Pendulum-v1"), np.random.default_rng(0)
    network = ActorCritic(config)
    shapes = network.blank_weights() | moments.initial(config)
    weights = {name: np.asarray(rng.normal(0, 0.3, array.shape), np.float32) for name, array in shapes.items()}
    weights |= {name: np.abs(array) for name, array in weights.items() if name.endswith("variance")}
    observations = np.float32([[0.1, -0.2, 0.3], [1, 0, 500]])
    in_tensorflow = network.step(tf.nest.map_structure(tf.constant, weights), tf.constant(observations))
    for ours, theirs in zip(
        Compiler(network, "auto").predictor(network.step, lambda: weights)(observations), in_tensorflow, strict=True
    ):
        assert ours == pytest.approx(theirs.numpy(), abs=1e-5)


class TenTimesTheTime:
    def refresh(self):
        pass

    def __call__(self, observations):
        return np.zeros((len(observations), 2)), 10 * observations[:, 0]


def clock_rollouts(**kwargs):
    worker = collector(settings(toy("Clock"), env_kwargs=json.dumps(kwargs), gamma=0.5, gae_lambda=1.0))
    worker._predictor = TenTimesTheTime()
    return worker.collect


@pytest.mark.parametrize(
    ("kwargs", "first_episode"),
    [
        ({"ends_at": 2}, [1 + 0.5 * 1, 1]),
        ({"max_episode_steps": 2}, [1 + 0.5 * 11, 1 + 0.5 * 20]),
        ({"ends_at": 2, "max_episode_steps": 2}, [1 + 0.5 * 1, 1]),
    ],
)
def test_only_a_time_limit_bootstraps_and_from_the_last_observation(kwargs, first_episode):
    samples, episodes = clock_rollouts(**kwargs)(envs=1, steps=3)
    assert samples["numbers"].ravel().tolist() == [0, 1, 0]
    assert samples["returns"].tolist() == [*first_episode, 1 + 0.5 * 10]
    assert [episode[:2] for episode in episodes] == [(2, 2)]


def test_episodes_run_on_across_rollouts_while_the_share_changes():
    rollouts = clock_rollouts(ends_at=3)
    assert rollouts(envs=1, steps=2)[1] == []
    samples, episodes = rollouts(envs=2, steps=2)
    assert samples["numbers"].ravel().tolist() == [2, 0, 0, 1]
    assert [episode[:2] for episode in episodes] == [(3, 3)]


def test_the_first_returns_are_in_the_rewards_own_scale():
    config = settings(toy("Clock"), env_kwargs='{"reward": 1e-6}', gamma=0.5, gae_lambda=1.0)
    assert collector(config).collect(1, 2)[0]["returns"] == pytest.approx([1.5e-6, 1e-6], rel=1e-4)


@pytest.mark.parametrize(
    ("kwargs", "what"), [({"reward": math.nan}, "a reward"), ({"tick": math.inf}, "an observation")]
)
def test_an_environment_that_gives_nonsense_is_named(kwargs, what):
    with pytest.raises(UserError, match=f"Clock-v0 gave {what} that is NaN or infinite"):
        clock_rollouts(**kwargs)(envs=1, steps=2)
