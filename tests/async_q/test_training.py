"""Whole runs: learning, reports, resuming and the cluster."""

import contextlib
import re

import numpy as np
import pytest

from tests.async_q import tasks
from tests.helpers import Process, events, metrics, restore_with_tf1, tfdist
from tfdist import checkpoint, load_model
from tfdist.cluster.network import free_ports

QUICK = [
    *("--hidden_size=32", "--num_actors=32", "--learning_rate=0.02", "--epsilon=1e-4", "--discount=0.5"),
    *("--target_q_update_step=256", "--exchange_period=4", "--ep_end=0.5", "--ep_end_t=1000", "--test_ep=0"),
]


def train(run_dir, *flags, env_name=tasks.LOCK, threads=1, status=0):
    place = [f"--run_dir={run_dir}", "--num_workers=0", f"--num_threads={threads}"]
    return tfdist("async_q", f"--env_name={env_name}", *QUICK, *place, *flags, status=status)


def assert_opens_the_lock(run_dir):
    q = load_model(run_dir).predict(np.eye(5)[:4])["q"]
    assert tuple(q.argmax(axis=1)) == tasks.CODE
    assert q.max(axis=1) == pytest.approx([0.125, 0.25, 0.5, 1], abs=0.05)


@pytest.mark.slow
def test_two_asynchronous_workers_learn_the_true_values(tmp_path):
    train(tmp_path, "--max_step=16000", "--dueling", "--double_q", "--momentum=0.5", threads=2)
    assert_opens_the_lock(tmp_path)
    assert tfdist("evaluate", tmp_path, "--episodes=3", "--json").json()["mean_return"] == 1


def test_tensorflows_kernels_learn_them_too(tmp_path):
    train(tmp_path, "--max_step=16000", "--kernels=tensorflow")
    assert_opens_the_lock(tmp_path)


@pytest.mark.slow
def test_the_originals_command_lines_learn_by_its_protocol(tmp_path):
    ps, *workers = (f"0.0.0.0:{port}" for port in free_ports(3))  # This host means loopback.
    flags = [f"--ps_hosts={ps}", f"--worker_hosts={','.join(workers)}", f"--env_name={tasks.LOCK}", *QUICK]
    flags += ["--max_step=12000", "--exchange_period=1"]
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(
                Process.tfdist(
                    *("async_q", *flags, f"--job_name={job}", f"--task_index={index}"),
                    log=tmp_path / f"{job}{index}.log",
                    cwd=tmp_path,
                )
            )
            for job, index in [("worker", 0), ("worker", 1), ("ps", 0)]
        ]
        assert [process.wait() for process in processes] == [0, 0, 0], processes[0].output
    assert_opens_the_lock(tmp_path / "logs")


def test_a_time_limit_is_not_an_ending_and_rewards_keep_their_size(tmp_path):
    train(tmp_path, "--max_step=10000", env_name=tasks.TREADMILL)
    # 3 + 1.5 + 0.75 + ...; taking the limit for an ending would give 4, and clipping the rewards 2.
    assert load_model(tmp_path).predict([[1]])["q"][0] == pytest.approx([6, 6], abs=0.15)


def test_the_report_has_the_originals_tags_and_line(tmp_path):
    result = train(tmp_path, "--max_step=1024", "--test_step=512", "--nocorrected", env_name=tasks.TREADMILL)
    line = r"\navg_r: 1\.5000, avg_l: \d+\.\d{6}, avg_q: -?\d\.\d{6}, avg_ep_r: 3\.0000, max_ep_r: 3\.0000, "
    assert len(re.findall(line + r"min_ep_r: 3\.0000, # game: 256\n", result.out)) == 2

    written, prefix = events(tmp_path), f"{tasks.TREADMILL}-detail/"
    averages = ["average.reward", "average.loss", "average.q", "training.learning_rate"]
    episodes = [f"episode.{name}" for name in ("max reward", "min reward", "avg reward", "num of game")]
    assert set(written.Tags()["scalars"]) == {
        "step/sec",
        *(f"time/{phase}" for phase in ("simulating", "acting", "learning", "waiting")),
        "episode/return",
        "episode/length",
        *(prefix + tag for tag in averages + episodes),
    }
    assert set(written.Tags()["histograms"]) == {"episode.rewards", "episode.actions"}
    rates = [(event.step, event.value) for event in written.Scalars(prefix + "training.learning_rate")]
    assert rates == [(512, pytest.approx(0.02 * 513 / 1024)), (1024, pytest.approx(0.02 / 1024))]
    assert [event.step for event in written.Scalars("step/sec")] == list(range(128, 1025, 128))
    assert metrics(tmp_path)[-1].items() >= {"episode/return": 6, "episode/length": 2, "episodes": 512}.items()
    assert metrics(tmp_path)[-1].items() >= {"step": 1024, "env_steps": 1024, prefix + "average.reward": 1.5}.items()


def test_a_resume_restores_the_target_and_the_slots(tmp_path):
    train(tmp_path, "--max_step=384", "--dueling", "--history_length=2")
    saved = checkpoint.load(tmp_path).arrays
    name = "prediction/adv_out/Matrix"
    target, slot = f"tfdist/target/{name}", f"tfdist/optimizer/{name}/RMSProp"
    assert np.any(checkpoint.load(tmp_path / "model.ckpt-0").arrays[target] != saved[target])
    assert np.any(saved[target] != saved[name])
    assert saved[slot].max() < 0.95
    like = {"step": np.int32(0), name: saved[name]}
    assert restore_with_tf1(tmp_path / "model.ckpt-384", like)["step"] == 384

    train(tmp_path, "--max_step=400", "--learning_rate=0", "--decay=1")
    resumed = checkpoint.load(tmp_path).arrays
    assert resumed["step"] == 416
    for key in (name, target, slot):
        np.testing.assert_array_equal(resumed[key], saved[key])


@pytest.mark.slow
def test_both_protocols_take_the_same_steps_and_a_seed_fixes_them(tmp_path):
    def weights(name, *flags):
        train(tmp_path / name, "--max_step=512", "--num_actors=4", *flags)
        return checkpoint.load(tmp_path / name).arrays["prediction/q/Matrix"]

    local_steps = weights("local")
    np.testing.assert_allclose(weights("gradients", "--exchange_period=1"), local_steps, atol=1e-5)
    assert np.abs(weights("other", "--random_seed=1") - local_steps).max() > 0.1


def test_a_nan_stops_the_run_unsaved(tmp_path):
    assert "gave a reward that is NaN" in train(tmp_path, env_name=tasks.BROKEN, status=2).err
    assert checkpoint.load(tmp_path).step == 0
    assert (
        "is NaN or infinite at step"
        in train(tmp_path / "diverged", "--learning_rate=1e30", env_name=tasks.TREADMILL, status=1).err
    )
    assert checkpoint.load(tmp_path / "diverged").step == 0
