"""Empty rows are not learnt from or counted, in any trainer."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tests.envs.batches import Relay, vector
from tests.helpers import metrics, tfdist
from tfdist import Hook, learn
from tfdist.rl import gaps

HERE = {"num_workers": 0, "num_threads": 1}


@pytest.mark.parametrize("valid", [[0, 1, 0, 1, 1], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]])
def test_a_mean_has_the_gradient_of_the_real_steps_alone(valid):
    valid, targets = np.array(valid, bool), np.arange(5, dtype=np.float32)
    outputs = tf.constant([[10.0], [20], [30], [40], [50]])
    with tf.GradientTape() as tape:
        tape.watch(outputs)
        batch, moved = gaps.closed({gaps.VALID: tf.constant(valid), "targets": tf.constant(targets)}, outputs)
        loss = tf.reduce_mean((moved[:, 0] - batch["targets"]) ** 2)
    expected = valid * 2 * (outputs.numpy()[:, 0] - targets) / max(valid.sum(), 1)
    np.testing.assert_allclose(tape.gradient(loss, outputs)[:, 0], expected, rtol=1e-6)
    assert not valid.any() or set(batch["targets"].numpy()) == set(targets[valid])


class Counted(Relay):
    """Keeps every game that is built in the list `games`."""

    games = None

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.games.append(self)


class StepsTaken(Hook):
    def after_create_session(self, session):
        session.envs.set_attr("prize", 0.0)

    def after_run(self, session, report):
        assert set(session.envs.get_attr("prize")) == {0}
        self.counted, self.taken = session.step, sum(game.steps_taken for game in Counted.games)


TRAINERS = {
    "ppo": {"total_steps": 200, "num_envs": 6, "rollout_steps": 8, "lstm_size": 4, "sequence_length": 4, "epochs": 1},
    "a3c": {"total_steps": 200, "envs_per_worker": 6},
    "async_q": {"max_step": 200, "num_actors": 2, "algorithm": "n_step_q"},
}


@pytest.mark.slow
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_game_is_trained_on_and_evaluated(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(Counted, "games", [])
    hook, flags = StepsTaken(), {"env_kwargs": {"masks": "info"}, "run_dir": tmp_path, **HERE, **TRAINERS[trainer]}
    model = learn(trainer, Counted, hooks=[hook], log_info=["clock"], **flags)
    assert hook.counted == hook.taken >= 200
    last = [line for line in metrics(tmp_path) if "episode/clock" in line][-1]
    assert last["episode/return"] == 0 and last["episode/clock"] == pytest.approx(last["episode/length"])
    assert model.act(np.zeros(2, np.float32), action_mask=[0, 0, 1])[0] == 2
    result = tfdist("evaluate", tmp_path, "--episodes=4", "--json", f"--video={tmp_path / 'game.mp4'}").json()
    assert 4 < result["episodes"] <= 12 and result["mean_length"] <= 5 and (tmp_path / "game.mp4").exists()


@pytest.mark.slow
def test_unreal_learns_from_agents_that_come_and_go(tmp_path):
    flags = {"parallel_size": 2, "experience_history_size": 20, "local_t_max": 4, "exchange_period": 1}
    learn(
        "unreal",
        Relay,
        env_kwargs={"image": True, "masks": "info"},
        max_time_step=30,
        run_dir=tmp_path,
        **flags,
        **HERE,
    )
    assert metrics(tmp_path)[-1]["step"] >= 30 and metrics(tmp_path)[-1]["episodes"] > 3
    assert 2 <= tfdist("evaluate", tmp_path, "--episodes=2", "--json").json()["episodes"] <= 6


@pytest.mark.slow
def test_ppo_learns_the_best_allowed_action_from_a_batch(tmp_path):
    flags = {"num_envs": 16, "rollout_steps": 16, "total_steps": 2500, "learning_rate": 0.01, "epochs": 4}
    model = learn("ppo", functools.partial(vector, masks="info"), run_dir=tmp_path, **flags, **HERE)
    seen = np.array([1, 100], np.float32)
    assert [model.act(seen, action_mask=mask)[0] for mask in ([0, 1, 1], [1, 1, 0])] == [2, 1]
