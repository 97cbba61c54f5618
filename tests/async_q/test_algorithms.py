"""Sarsa, n-step Q and PQN beside the original's algorithm, and the defaults that they and the budget bring."""

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from tests.async_q import tasks
from tests.helpers import settled, tfdist
from tfdist import WorkerContext, checkpoint, load_model
from tfdist.async_q.network import as_target, make_network
from tfdist.async_q.trainer import AsyncQ
from tfdist.async_q.worker import AsyncQWorker
from tfdist.cluster.replica import Replica


class Script(gymnasium.Env):
    """Observes a number and pays 1 a step: 1, 2, the end; 4, 5, a time limit at 6; 7, 8, 9."""

    observation_space = spaces.Box(0, 99, (1,))
    action_space = spaces.Discrete(2)
    number = 0

    def __init__(self, mask=None):
        self.info = {} if mask is None else {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], self.info

    def step(self, action):
        self.number += 1
        return np.float32([self.number]), 1.0, self.number == 3, self.number == 6, self.info


def scripted_worker(**flags):
    """In state s the online network's Q values are (2s, s), and the target network's (10s, 20s)."""
    flags = {"rollout_steps": 6, "num_actors": 1, "hidden_size": 1, "discount": 0.5, "layer_norm": False, **flags}
    config = settled(AsyncQ, env_name=tasks.register("Script-v0", Script), **flags)
    replicas = {group.name: Replica(group) for group in AsyncQ.groups(config)}
    worker = AsyncQWorker(config, WorkerContext(0, 1, replicas, np.random.default_rng(0)))
    ones = {f"prediction/{name}/Matrix": [[1]] for name in ("l1", "l3")}
    for name, replica in replicas.items():
        q_matrix = {"prediction/q/Matrix": [[2, 1]] if name == "online" else [[10, 20]]}
        weights = make_network(config).blank_weights() | ones | q_matrix
        replica.load([replica.layout.pack_arrays(weights | as_target(weights))])
    worker._learner.refresh()
    return worker


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"algorithm": "one_step_q"}, [1 + 40 / 2, 1, 1 + 100 / 2, 1 + 120 / 2, 1 + 160 / 2, 1 + 180 / 2]),
        ({"algorithm": "sarsa"}, [1 + 20 / 2, 1, 1 + 50 / 2, 1 + 60 / 2, 1 + 80 / 2, 1 + 90 / 2]),
        ({"algorithm": "n_step_q"}, [1.5, 1, 1.5 + 120 / 4, 1 + 120 / 2, 1.5 + 180 / 4, 1 + 180 / 2]),
        ({"algorithm": "n_step_q", "double_q": True}, [1.5, 1, 1.5 + 60 / 4, 1 + 60 / 2, 1.5 + 90 / 4, 1 + 90 / 2]),
        (
            {"algorithm": "pqn", "q_lambda": 0.25},
            [1 + (3 + 1 / 4) / 2, 1, 1 + (7.5 + 7 / 4) / 2, 7, 1 + (12 + 10 / 4) / 2, 10],
        ),
    ],
)
def test_targets_by_hand_with_an_ending_and_a_time_limit(flags, expected):
    worker, greedy = scripted_worker(**flags), np.zeros(1)
    rollout = worker._collect(greedy)
    assert rollout.observations.ravel().tolist() == [1, 2, 4, 5, 7, 8, 9]
    assert worker._targets(rollout).ravel().tolist() == expected


@pytest.mark.parametrize(
    ("flags", "mask", "expected"),
    [
        ({"algorithm": "one_step_q"}, [1, 0], [1 + 20 / 2, 1, 1 + 50 / 2, 1 + 60 / 2, 1 + 80 / 2, 1 + 90 / 2]),
        ({"algorithm": "sarsa"}, [0, 1], [1 + 40 / 2, 1, 1 + 100 / 2, 1 + 120 / 2, 1 + 160 / 2, 1 + 180 / 2]),
        ({"algorithm": "n_step_q", "double_q": True}, [0, 1], [1.5, 1, 31.5, 1 + 120 / 2, 46.5, 1 + 180 / 2]),
        ({"algorithm": "pqn", "q_lambda": 0.0}, [0, 1], [1 + 2 / 2, 1, 1 + 5 / 2, 1 + 6 / 2, 1 + 8 / 2, 1 + 9 / 2]),
    ],
)
def test_targets_value_only_the_actions_that_are_allowed(flags, mask, expected):
    worker, greedy = scripted_worker(env_kwargs=f'{{"mask": {mask}}}', **flags), np.zeros(1)
    assert worker._targets(worker._collect(greedy)).ravel().tolist() == expected


def test_floors_are_drawn_per_actor_unless_pinned():
    assert set(scripted_worker(num_actors=32)._floors) == {0.1, 0.01, 0.5}
    assert scripted_worker(num_actors=8, ep_end=0.0)._floors.tolist() == [0] * 8


def test_sarsa_values_the_actions_that_it_goes_on_to_take():
    worker, random = scripted_worker(algorithm="sarsa"), np.ones(1)
    worker._collect(random)
    rollouts, targets = [], []
    for _ in range(12):
        rollouts.append(worker._collect(random))
        targets.append(worker._targets(rollouts[-1]))
    states = np.concatenate([rollout.observations[:-1] for rollout in rollouts]).ravel()
    actions = np.concatenate([rollout.actions for rollout in rollouts]).ravel()
    assert np.ravel(targets)[:-1].tolist() == (1 + 0.5 * states * np.array([10, 20])[actions])[1:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["one_step_q", "sarsa", "n_step_q", "pqn"])
def test_each_learns_a_users_game_at_its_defaults_and_resumes_and_exports(algorithm, tmp_path):
    run_dir, place = tmp_path / "run", ["--num_workers=0", "--num_threads=2"]
    flags = [f"--algorithm={algorithm}", f"--env_name={tasks.CATCH}", "--hidden_size=64", "--test_ep=0"]
    steps = 8000 if algorithm == "pqn" else 24_000
    assert "Warning" not in tfdist("async_q", *flags, *place, f"--max_step={steps}", f"--run_dir={run_dir}").err
    assert tfdist("evaluate", run_dir, "--episodes=50", "--json").json()["mean_return"] > 0.4  # Chance gives -0.6.
    assert any("target" in name for name in checkpoint.load(run_dir).arrays) == (algorithm != "pqn")
    if algorithm == "pqn":
        assert "afresh" not in tfdist("async_q", *place, f"--max_step={steps + 500}", f"--run_dir={run_dir}").err
        tfdist("export", run_dir, tmp_path / "saved")
        states = np.eye(30, dtype=np.float32)[:4, :, None]
        served = tf.saved_model.load(str(tmp_path / "saved")).signatures["serving_default"](states=tf.constant(states))
        np.testing.assert_allclose(served["q"], load_model(run_dir).predict(states)["q"], atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "schedules", "warnings"),
    [
        ({"env_name": "CartPole-v1", "max_step": 50_000}, (10_000, 250), []),
        ({"env_name": "CartPole-v1"}, (4_000_000, 40_000), []),
        ({"env_name": "CartPole-v1", "max_step": 50_000, "ep_end_t": 60_000}, (60_000, 250), ["--ep_end_t=10000"]),
        ({"max_step": 20_000}, (4000, 100), []),
        (
            {"max_step": 20_000, "preset": "original"},
            (4_000_000, 40_000),
            ["--ep_end_t=4000", "--target_q_update_step=100"],
        ),
        ({"max_step": 20_000, "algorithm": "sarsa"}, (4000, 100), []),
    ],
)
def test_schedules_follow_the_budget_except_under_the_original_preset(flags, schedules, warnings, capsys):
    config = settled(AsyncQ, **flags)
    assert (config.ep_end_t, config.target_q_update_step) == schedules
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]
    assert [line.partition("Try ")[2].rstrip(".") for line in lines] == warnings


def test_a_short_run_prefers_a_large_mean_to_a_sure_small_reward(tmp_path):
    flags = ["--algorithm=pqn", f"--env_name={tasks.WAGER}", "--max_step=4000", "--hidden_size=16"]
    tfdist("async_q", *flags, "--num_workers=0", "--num_threads=1", f"--run_dir={tmp_path}")
    sure, risky = load_model(tmp_path).predict([[1]])["q"][0]
    assert risky > max(sure, 1) + 0.5


def test_another_algorithm_has_its_own_folder_and_a_time_limit_warns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--algorithm=sarsa", "--env_name=CartPole-v1", "--num_workers=0", "--num_threads=1", "--max_seconds=0"]
    assert "of actions are still random" in tfdist("async_q", *flags).err
    assert load_model("runs/async_q/sarsa-CartPole-v1").describe()["algorithm"] == "sarsa"
