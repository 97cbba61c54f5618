"""IMPALA's loss by hand, from the environment on, and what it takes and learns as a command."""

import math

import numpy as np
import pytest
import tensorflow as tf

import tfdist
from tests import helpers
from tests.ppo.toys import toy
from tfdist.cluster.replica import Replica
from tfdist.impala.config import ImpalaConfig
from tfdist.impala.trainer import IMPALA
from tfdist.nn.torso import SideEffects


def new_worker(env_name, **flags):
    config = IMPALA.configure(ImpalaConfig.of(env_name=env_name, **{"normalize_returns": False, **flags}), None)
    replicas = {group.name: Replica(group) for group in IMPALA.groups(config)}
    return IMPALA.new_worker(config, tfdist.WorkerContext(0, 1, replicas, np.random.default_rng(0)))


def collect(worker):
    config = worker.config
    message = worker.act(config.envs_per_worker, config.rollout_steps, step=0, updates=0, statistics={}, scheduled={})[
        "message"
    ]
    return {name: x.reshape(-1, *x.shape[2:]) for name, x in message.items()}


def objective(worker, batch):
    return worker.objective(*tf.nest.map_structure(tf.constant, (worker._arrays(), batch)), SideEffects())


@pytest.mark.parametrize(
    ("env_kwargs", "vtrace", "advantages"),
    [
        ('{"ends_at": 3}', True, [-1 + (-1 - 3 / 3) / 3, -1 - 3 / 3, -3, -1]),
        ('{"max_episode_steps": 3}', True, [-1 + (-1 - 1 / 3) / 3, -1 - 1 / 3, -1, -1]),
        ('{"ends_at": 3}', False, [1.75 - 4, 1.5 - 4, 1 - 4, 3 - 4]),
    ],
)
def test_the_loss_by_hand_with_an_ending_and_a_time_limit(env_kwargs, vtrace, advantages):
    """Every step pays 1, and every state is worth 4. The learner gives each action 1/2, and the actor gave its 3/4."""
    flags = {"gamma": 0.5, "gae_lambda": 1.0, "envs_per_worker": 1, "rollout_steps": 4, "entropy_weight": 0.1}
    worker = new_worker(toy("Clock"), env_kwargs=env_kwargs, vtrace=vtrace, **flags)
    replica = worker.context.replicas["weights"]
    weights = {name: np.full_like(x, 4 if x.shape == (1,) else 0) for name, x in replica.arrays().items()}
    replica.load([replica.layout.pack_arrays(weights)])
    batch = collect(worker)
    batch["old_heads"] = np.float32(math.log(3) * np.eye(2)[batch["actions"][:, 0]])

    loss, report = objective(worker, batch)
    weighted = np.array(advantages) * (2 / 3 if vtrace else 1)
    assert report["targets"].numpy()[:4] == pytest.approx(4 + weighted)
    weighted = np.resize(weighted, 5)  # A copy of the first step stands in for the row to bootstrap from.
    assert float(loss) == pytest.approx(np.mean(weighted * math.log(2) - 0.1 * math.log(2) + 0.5 * weighted**2))


def test_without_lag_the_learner_recomputes_the_policy_of_an_actor_with_memory():
    worker = new_worker(toy("Recall"), lstm_size=4, envs_per_worker=2, rollout_steps=4)
    collect(worker)  # The second trajectory begins in the middle of an episode.
    params, batch = tf.nest.map_structure(tf.constant, (worker._arrays(), collect(worker)))
    outputs, real = worker.network(params, batch, 5), batch["valid"].numpy()
    assert outputs.head.numpy()[real] == pytest.approx(batch["old_heads"].numpy()[real], abs=1e-7)
    goes_on = (real & ~batch["ends"].numpy())[:-1]
    assert outputs.states.numpy()[:-1][goes_on] == pytest.approx(batch["states"].numpy()[1:][goes_on], abs=1e-6)


@pytest.mark.parametrize(("total_steps", "batch_size"), [(1000, 80), (300_000, 200), (10_000_000, 640)])
def test_the_batch_follows_the_budget_unless_it_is_given(total_steps, batch_size):
    assert helpers.settled(IMPALA, env_name="CartPole-v1", total_steps=total_steps).batch_size == batch_size
    assert helpers.settled(IMPALA, env_name="CartPole-v1", total_steps=total_steps, batch_size=640).batch_size == 640


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "least"),
    [
        ("Recall", ["--lstm_size=8", "--rollout_steps=6", "--total_steps=10000", "--env_threads=2"], 1),
        ("Aim", ["--rollout_steps=2", "--total_steps=8000", "--initial_std=0.3", "--loss=ppo"], -3),
        ("Doors", ["--rollout_steps=2", "--total_steps=4000"], 2.1),
    ],
)
def test_two_workers_learn_memory_continuous_actions_and_masks(name, flags, least, tmp_path):
    run = [f"--env_name={toy(name)}", "--num_workers=0", "--num_threads=2", f"--run_dir={tmp_path}"]
    helpers.tfdist("impala", *run, "--hidden_sizes=16", "--learning_rate=0.005", "--batch_size=64", *flags)
    assert helpers.tfdist("evaluate", tmp_path, "--json", "--episodes=100").json()["mean_return"] >= least


@pytest.mark.slow
def test_a_lagging_run_on_a_batched_simulator_with_a_schedule_and_a_hook(tmp_path):
    class Heavier(tfdist.Hook):
        def after_create_session(self, session):
            session.envs.set_attr("gravity", 12.0)

        def end(self, session):
            self.gravity = session.envs.get_attr("gravity")

    hook = Heavier()
    flags = {"vectorization_mode": "vector_entry_point", "num_workers": 0, "num_threads": 2, "learner_acts": False}
    flags |= {"total_steps": 8000, "envs_per_worker": 4, "extra_lag": 30, "entropy_weight": lambda left: left / 10}
    model = tfdist.learn("impala", "CartPole-v1", hooks=[hook], run_dir=str(tmp_path), **flags)
    assert hook.gravity == (12.0, 12.0)
    assert model.act(np.zeros(4, np.float32))[0] in (0, 1)
    assert model.checkpoint.state["updates"] > 8000 / 80 - 30  # Resets take up rows, and are not counted as steps.
    log = helpers.events(tmp_path)
    assert 22 <= log.Scalars("train/policy_lag")[-1].value <= 39  # The mean includes the 30 updates in which it grows.
    assert 0 < log.Scalars("train/entropy_weight")[-1].value < 0.1


def test_the_first_reward_of_a_sparse_task_is_not_divided_by_a_deviation_of_nothing():
    worker = new_worker(toy("Clock"), normalize_returns=True, envs_per_worker=4, rollout_steps=4, batch_size=16)
    worker.take_role(learner=0, now=1.0)
    losses = []
    for reward in (0, 0, 1, 0):
        message = worker.act(4, 4, step=0, updates=0, statistics={}, scheduled={})["message"]
        worker.buffer.add(message | {"rewards": reward * message["rewards"]})
        losses.append(worker.update(1, 1e-3)["loss/value"])
        worker.updates += 1
    assert 0.01 < losses[2] < 100
