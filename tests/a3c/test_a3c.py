"""A3C's loss by hand, and what it learns through the asynchronous path."""

import math

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import tfdist
from tests.ppo.toys import toy
from tfdist import WorkerContext, load_checkpoint
from tfdist.a3c.config import A3CConfig
from tfdist.a3c.trainer import A3C
from tfdist.cluster.replica import Replica
from tfdist.nn.torso import SideEffects
from tfdist.rl.agent import moments
from tfdist.rl.data_parallel import SampleMoments


def worker_on_a_clock(env_kwargs):
    """Every step pays 1, every state is worth 4, and both actions are equally likely."""
    flags = {"gamma": 0.5, "envs_per_worker": 1, "rollout_steps": 4, "normalize_returns": False, "entropy_weight": 0.1}
    config = A3C.configure(A3CConfig.of(env_name=toy("Clock"), env_kwargs=env_kwargs, **flags), None)
    groups = A3C.groups(config)
    replicas = {group.name: Replica(group) for group in groups}
    worker = A3C.new_worker(config, WorkerContext(0, 1, replicas, np.random.default_rng(0)))
    weights = {name: np.full_like(x, 4 if x.shape == (1,) else 0) for name, x in groups[0].weights.items()}
    replica = replicas[groups[0].name]
    replica.load([replica.layout.pack_arrays(weights)])
    return worker


@pytest.mark.parametrize(
    ("env_kwargs", "returns"),
    [
        ('{"ends_at": 2}', [1.5, 1, 1.5, 1]),
        ('{"ends_at": 3}', [1.75, 1.5, 1, 1 + 4 / 2]),
        ('{"max_episode_steps": 3}', [1.75 + 4 / 8, 1.5 + 4 / 4, 1 + 4 / 2, 1 + 4 / 2]),
    ],
)
def test_returns_and_loss_by_hand_with_an_ending_and_a_time_limit(env_kwargs, returns):
    worker = worker_on_a_clock(env_kwargs)
    samples, _ = worker.collect(envs=1, steps=4)
    assert samples["returns"] == pytest.approx(returns)

    batch = tf.nest.map_structure(tf.constant, samples)
    loss, _ = worker.objective(tf.nest.map_structure(tf.constant, worker._arrays()), batch, SideEffects())
    advantages = np.array(returns) - 4
    assert float(loss) == pytest.approx(np.mean(advantages * math.log(2) - 0.1 * math.log(2) + 0.5 * advantages**2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "least"),
    [
        ("Recall", ["--lstm_size=8", "--rollout_steps=6", "--total_steps=10000"], 1),
        ("Aim", ["--rollout_steps=2", "--total_steps=8000", "--exchange_period=2", "--initial_std=0.3"], -3),
        ("Doors", ["--rollout_steps=2", "--total_steps=3000"], 2.1),
    ],
)
def test_two_workers_learn_memory_continuous_actions_and_masks(name, flags, least, tmp_path):
    run = [f"--env_name={toy(name)}", "--num_workers=0", "--num_threads=2", f"--run_dir={tmp_path}"]
    tfdist("a3c", *run, "--hidden_sizes=16", "--learning_rate=0.005", "--rmsprop_decay=0.9", *flags)
    assert tfdist("evaluate", tmp_path, "--json", "--episodes=100").json()["mean_return"] >= least
    mean_squares = [array for name, array in load_checkpoint(tmp_path).arrays.items() if name.endswith("/RMSProp")]
    assert mean_squares and all(array.min() < 1 for array in mean_squares)


def test_moments_that_no_worker_has_pushed_yet_carry_no_weight():
    initial = {"observations/mean": np.zeros(1), "observations/variance": np.ones(1)}
    merged = moments.merged(initial, 32, {"observations": SampleMoments.of(np.array([[998.0], [1002.0]]))})
    assert (merged["observations/mean"], merged["observations/variance"]) == (1000, 4)
