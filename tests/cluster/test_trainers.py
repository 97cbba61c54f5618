"""Each trainer loses a worker, its ps and its coordinator at once. `test_kill_matrix` takes them one by one."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfdist
from tests import helpers
from tests.cluster.running import assert_gone, child_named
from tests.helpers import Process, events, metrics, wait_until

TRAINERS = {
    "thought_game": ["--num_for_update=20", "--train_iters=100000"],
    "source_game": ["--preset=stand_in", "--num_for_update=4", "--parallel=2", "--max_iters=100000"],
    "ppo": ["--preset=cartpole", "--total_steps=100000000", "--learners=all"],
    "a3c": ["--preset=cartpole", "--total_steps=100000000"],
    "impala": ["--preset=cartpole", "--total_steps=100000000"],
    "dqn": ["--preset=cartpole", "--total_steps=100000000", "--replay_size=10000", "--learning_starts=500"],
    "async_q": ["--env_name=CartPole-v1"],
    "unreal": ["--parallel_size=2", "--experience_history_size=50", "--exchange_period=2"],
    "dl2": ["--preset=small", "--training_mode=SL+RL", "--num_agents=2", "--val_dataset=0", "--tot_num_steps=1000000"],
}


@pytest.mark.slow
@pytest.mark.parametrize("command", TRAINERS)
def test_training_goes_on(command, tmp_path):
    run_dir = tmp_path / "run"
    flags = [*TRAINERS[command], "--num_workers=2", "--recovery_secs=0.5", f"--run_dir={run_dir}"]
    with Process.tfdist(command, *flags, log=tmp_path / "log") as process:

        def saves_progress(since):
            """Waits until a coordinator that began after that much output has saved a later step than it began at."""
            began = wait_until(
                lambda: re.search(r"Resuming from .* at step ([\d,]+)|fresh weights", process.output[since:]),
                explain=lambda: process.output,
            )
            first = int((began[1] or "0").replace(",", ""))
            wait_until(lambda: newest(run_dir) > first, 300, explain=lambda: process.output)
            return first

        assert saves_progress(0) == 0
        since = len(process.output)
        for victim in [child_named(process, name) for name in ("worker1", "ps0", "chief")]:
            victim.kill()
        resumed_at = saves_progress(since)
        children = process.children()
        process.popen.terminate()
        assert process.wait() == 0, process.output
    assert_gone(children)
    assert process.output.count("fresh weights") == 1
    assert tfdist.load_model(run_dir).checkpoint.step > resumed_at > 0
    log = events(run_dir)
    curves = [[point.step for point in log.Scalars(tag)] for tag in log.Tags()["scalars"] if "step/sec" in tag]
    for steps in [[line["step"] for line in metrics(run_dir)], *curves]:
        assert steps and steps == sorted(set(steps))


def newest(run_dir):
    return max((int(path.stem.rpartition("-")[2]) for path in run_dir.glob("*-[0-9]*.index")), default=0)


def torso(space):
    """This module imports Keras before the tasks are forked, so none of them has to."""
    return keras.Sequential(
        [keras.Input(space.shape), keras.layers.BatchNormalization(), keras.layers.Dense(16, "tanh")]
    )


@pytest.mark.slow
def test_a_keras_torso_on_two_ps_tasks_survives_a_kill_and_exports(tmp_path):
    run_dir = tmp_path / "run"
    flags = ["--preset=cartpole", f"--network={__name__}:torso", "--num_ps=2", "--num_workers=2"]
    with Process.tfdist("ppo", *flags, f"--run_dir={run_dir}", log=tmp_path / "log") as process:
        wait_until(lambda: metrics(run_dir), explain=lambda: process.output)
        child_named(process, "worker0").kill()
        wait_until(lambda: "Resuming from" in process.output, explain=lambda: process.output)
        wait_until(lambda: metrics(run_dir)[-1].get("recent_return", 0) > 60, 300, lambda: process.output)
        process.popen.terminate()
        assert process.wait() == 0, process.output
    model = tfdist.load_model(run_dir)
    assert any(array.any() for name, array in model.checkpoint.arrays.items() if name.endswith("moving_mean"))
    helpers.tfdist("export", run_dir, tmp_path / "out")
    observations = np.random.default_rng(0).normal(0, 0.1, (16, 4)).astype(np.float32)
    exported = tf.saved_model.load(tmp_path / "out")
    actions = exported.signatures["act"](observation=tf.constant(observations))["action"]
    assert actions.numpy().tolist() == [model.act(observation)[0] for observation in observations]
