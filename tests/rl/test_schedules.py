"""Settings that change as a run goes on: functions of the progress, and the learner's limit behind `--target_kl`."""

import numpy as np
import pytest
import tensorflow as tf

import tfdist
from tests.helpers import metrics
from tests.rl.test_learner import BATCH, learner_of
from tests.training.levels import Levels
from tfdist.rl import schedules

ONE_PROCESS = {"num_workers": 0, "num_threads": 1}
PPO = {"num_envs": 2, "rollout_steps": 8, "epochs": 2, "batch_size": 8, "hidden_sizes": (4,), **ONE_PROCESS}


def half(remaining):
    return remaining / 2


def weights(run_dir, step):
    arrays = tfdist.load_checkpoint(next(run_dir.glob(f"*-{step}.index"))).arrays
    return np.concatenate([arrays[name].ravel() for name in tfdist.load_model(run_dir).serving().weights])


def test_a_users_loss_sees_the_schedules_without_being_traced_again_and_a_resume_needs_them(tmp_path):
    traces = []

    class Reporting(tfdist.PPO):
        def loss(self, batch, new):
            traces.append(1)
            loss, report = super().loss(batch, new)
            return loss, {**report, "clip": self.config.clip_range + 0, "entropy": self.config.entropy_weight + 0}

    def learn(**settings):
        return tfdist.learn(Reporting, Levels, run_dir=tmp_path, **PPO, **settings)

    learn(total_steps=64, learning_rate=lambda left: 0.01 * left**2, clip_range=half, entropy_weight=lambda _: 0.25)
    lines, left = metrics(tmp_path), np.array([1, 0.75, 0.5, 0.25])
    assert len(traces) == 1
    assert [line["train/learning_rate"] for line in lines] == pytest.approx(0.01 * left**2)
    assert [line["clip"] for line in lines] == [line["train/clip_range"] for line in lines] == list(left / 2)
    assert {(line["entropy"], line["train/entropy_weight"]) for line in lines} == {(0.25, 0.25)}

    with pytest.raises(tfdist.UserError, match="learning_rate was a function of the program"):
        learn(total_steps=80, entropy_weight=0)
    learn(total_steps=80, entropy_weight=0, learning_rate=3e-4)  # Both numbers are the ones that the run stores.
    last = metrics(tmp_path)[-1]
    assert (last["train/learning_rate"], last["clip"], last["entropy"]) == pytest.approx((3e-4 * 0.2, 0.1, 0))


@pytest.mark.parametrize(
    ("trainer", "settings"),
    [
        ("a3c", {"total_steps": 20, "envs_per_worker": 2, "normalize_observations": False, "normalize_returns": False}),
        ("async_q", {"max_step": 64, "num_actors": 2}),
        pytest.param(
            "unreal",
            {"max_time_step": 8, "preset": "a3c", "parallel_size": 1, "env_kwargs": {"level": 1, "shape": (84, 84, 3)}},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_every_trainer_learns_at_the_rate_that_the_function_gives(tmp_path, trainer, settings):
    settings = {"env_kwargs": {"level": 1}, **settings, **ONE_PROCESS}
    end = tfdist.learn(trainer, Levels, run_dir=tmp_path, learning_rate=lambda _: 0, **settings).checkpoint.step
    assert end > 0 and (weights(tmp_path, end) == weights(tmp_path, 0)).all()
    assert metrics(tmp_path)[-1]["train/learning_rate"] == 0


def test_what_cannot_be_a_schedule_is_refused(tmp_path):
    with pytest.raises(tfdist.UserError, match="Only these can: learning_rate, entropy_weight"):
        tfdist.learn("a3c", Levels, clip_range=half)
    with pytest.raises(tfdist.UserError, match="None of its settings can"):
        tfdist.learn("thought_game", learning_rate=half)
    for function, message in [
        (lambda: 1, "take one number"),
        (lambda left: left - 2, "0 or more"),
        (lambda _: np.nan, "0 or more"),
        (tf.keras.optimizers.schedules.CosineDecay(0.1, 1000), "takes a step"),
    ]:
        with pytest.raises(tfdist.UserError, match=message):
            schedules.find("learning_rate", schedules.live.Name.of(function, "rate"))(1.0)


def test_a_strangers_schedule_is_not_imported(tmp_path, monkeypatch):
    tfdist.learn("ppo", "CartPole-v1", run_dir=tmp_path / "run", total_steps=0, clip_range=half, **PPO)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
    with pytest.raises(tfdist.UserError, match=r"--clip_range_schedule names .*--trust_code"):
        tfdist.learn("ppo", run_dir=tmp_path / "run", total_steps=16, **ONE_PROCESS)


@pytest.mark.parametrize("batch_size", [1, 2], ids=["in a compiled loop", "one by one"])
def test_the_first_minibatch_over_the_limit_takes_no_step_and_ends_the_run(batch_size):
    def loss(params, batch, effects):
        return tf.reduce_mean(params["a"] * batch["a"]), {"size": tf.reduce_mean(batch["a"])}

    learner, values = learner_of(loss, example=BATCH, batch_size=batch_size, steps_per_call=3, limit=("size", 5))
    samples = {"a": np.float32([[1], [9]]), "b": np.zeros((2, 1))}
    for rows, taken in [([0] * 7, 7), ([0, 0, 0, 0, 1, 0, 0], 4), ([0, 0, 0, 1, 0], 3), ([1, 0], 0)]:
        before = values()[0]
        report = learner.run(samples, np.array(rows)[:, None], np.ones(len(rows)))
        assert (report["train/minibatches"], before - values()[0]) == (taken, taken)


def test_peers_stop_at_the_same_minibatch_as_one_learner(tmp_path):
    settings = {**PPO, "num_threads": 2, "total_steps": 48, "epochs": 20, "learning_rate": 0.02, "target_kl": 0.01}
    counts = []
    for who in ("one", "all"):
        tfdist.learn("ppo", "CartPole-v1", run_dir=tmp_path / who, learners=who, **settings)
        counts.append([line["train/minibatches"] for line in metrics(tmp_path / who)])
    assert counts[0] == counts[1] and 0 < counts[0][0] < 40
    assert metrics(tmp_path / "all")[0]["policy/approx_kl"] > 0.015
