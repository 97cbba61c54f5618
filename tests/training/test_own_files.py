"""A run replaces and removes only what it wrote, keeps its best and its final checkpoint, and has one curve."""

import contextlib
import json
import operator
import shutil
import subprocess
import tracemalloc

import grpc
import numpy as np
import pytest
import tensorboard_data_server
import tensorflow as tf
from tensorboard import context
from tensorboard.data import grpc_provider

import tfdist
from tests import helpers
from tests.release import runs, script
from tests.toy import Toy
from tfdist.training import rewind
from tfdist.training.hooks.best import KeepBestHook

ZEROS = {name: np.zeros(2, np.float32) for name in "abc"}


def train(run_dir, *hooks, system=Toy, **flags):
    config = system.config_class(run_dir=str(run_dir), num_workers=0, num_threads=1, units=1, **flags)
    tfdist.train(system, config, hooks=hooks)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "checkpoint"}


def lose(run_dir, name):
    """Leaves the folder as a kill before that save would have."""
    for path in run_dir.glob(f"{name}.*"):
        path.unlink()


def best_of(ranks):
    return KeepBestHook("mini", "rank", operator.gt, rank=lambda report: ranks[int(report.scalars["count"])])


def test_a_tf1_folder_keeps_all_its_files_and_the_run_goes_on_from_its_own(tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        saver = tf.compat.v1.train.Saver({name: tf.compat.v1.Variable(array) for name, array in ZEROS.items()})
        session.run(tf.compat.v1.global_variables_initializer())
        for name in ("mini", "model.ckpt-2", "model.ckpt-5"):
            saver.save(session, str(tmp_path / name))
    for name in ("flags.txt", "wall.2", "events.out.tfevents.1500000000.host"):
        (tmp_path / name).write_text("# mine")
    theirs, entries = contents(tmp_path), tf.train.get_checkpoint_state(tmp_path).all_model_checkpoint_paths

    for steps in (3, 5, 9):
        saver = tfdist.CheckpointSaverHook(save_steps=1, max_to_keep=2, sidecars=lambda s: {f"wall.{s.step}": "x"})
        train(tmp_path, best_of(range(9)), saver, steps=steps)
        assert tfdist.load_checkpoint(tmp_path).arrays["a"].tolist() == [steps] * 2
        assert contents(tmp_path).items() >= theirs.items()
    state = tf.train.get_checkpoint_state(tmp_path)
    assert list(state.all_model_checkpoint_paths) == [*entries, f"{tmp_path}/model.ckpt-8", f"{tmp_path}/model.ckpt-9"]
    assert [path.name for path in tmp_path.glob("*tfdist*.index")] == ["mini.tfdist.index"]
    assert "--steps=9" in (tmp_path / "flags.tfdist.txt").read_text()
    assert [line["step"] for line in helpers.metrics(tmp_path)] == list(range(9))


def test_another_runs_best_is_neither_replaced_nor_ranked_against(tmp_path):
    train(tmp_path / "other", best_of([9]), steps=1)
    train(tmp_path / "run", steps=1)
    for path in (tmp_path / "other").glob("mini.*"):
        shutil.copy(path, tmp_path / "run")
    train(tmp_path / "run", best_of([0, 1]), steps=2)
    assert [tfdist.load_checkpoint(tmp_path / "run" / name).state["rank"] for name in ("mini", "mini.tfdist")] == [9, 1]


def test_the_best_on_disk_outlives_a_crash(tmp_path):
    train(tmp_path, best_of([1, 2, 3]), steps=3)
    lose(tmp_path, "model.ckpt-3")
    train(tmp_path, best_of([1, 2]), steps=2)
    assert tfdist.load_checkpoint(tmp_path / "mini").step == 3
    train(tmp_path, best_of([0, 0, 0, 4]), steps=4)
    assert tfdist.load_checkpoint(tmp_path / "mini").step == 4


def test_a_final_checkpoint_stays_though_it_was_first_saved_for_recovery(tmp_path):
    for steps in (3, 9):
        train(tmp_path, steps=steps, recovery_secs=1e-9)
    assert sorted(path.stem for path in tmp_path.glob("*.index")) == [f"model.ckpt-{step}" for step in (0, 3, 8, 9)]


def test_a_failing_sidecar_does_not_cost_the_checkpoint(tmp_path):
    saver = tfdist.CheckpointSaverHook(sidecars=lambda session: {"note": str(1 / (2 - session.step))})
    with pytest.raises((ZeroDivisionError, tfdist.TfdistError)):
        train(tmp_path, saver, steps=2)
    assert tfdist.load_checkpoint(tmp_path).step == 2


@contextlib.contextmanager
def default_loader(logdir, port_file):
    """Gives a function from a tag to its steps, as TensorBoard's Rust server has them."""
    flags = [f"--logdir={logdir}", "--host=127.0.0.1", "--port=0", f"--port-file={port_file}", "--die-after-stdin"]
    with subprocess.Popen([tensorboard_data_server.server_binary(), *flags], stdin=subprocess.PIPE):
        helpers.wait_until(lambda: port_file.exists() and port_file.read_text().endswith("\n"))
        address = f"127.0.0.1:{int(port_file.read_text())}"
        with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
            provider = grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel))

            def steps(tag):
                found = provider.read_scalars(
                    context.RequestContext(), experiment_id="", plugin_name="scalars", downsample=1000
                )
                return [point.step for point in found.get(".", {}).get(tag, [])]

            yield steps


class Marks(tfdist.Hook):
    def __init__(self, tag, *steps):
        self.tag, self.steps = tag, steps

    def after_run(self, session, report):
        if session.step - 1 in self.steps:
            session.summaries.scalar(self.tag, 1)
        if session.step == 1:
            session.summaries.series("series", range(20))


def test_tensorboards_default_loader_shows_one_curve(tmp_path):
    run_dir = tmp_path / "run"
    train(run_dir, Marks("rare", 1, 2, 4, 7), tfdist.CheckpointSaverHook(save_steps=3), steps=8)
    lose(run_dir, "model.ckpt-8")
    lose(run_dir, "model.ckpt-6")
    train(run_dir, Marks("rare", 5), steps=6)
    train(run_dir, Marks("last", 6), steps=7)
    with default_loader(run_dir, tmp_path / "port") as steps:
        helpers.wait_until(lambda: steps("last"))
        assert (steps("rare"), steps("count"), steps("series")) == ([1, 2, 5], list(range(7)), list(range(20)))
    assert [point.step for point in helpers.events(run_dir).Scalars("rare")] == [1, 2, 5]


def test_the_events_of_a_run_without_an_id_are_cut_too(tmp_path):
    run_dir = runs.unpack("script", tmp_path / "run")
    lose(run_dir, "walk-3")
    script.train(run_dir, steps=2)
    events = [event for path in run_dir.glob("events.*") for event in tf.compat.v1.train.summary_iterator(str(path))]
    assert [event.step for event in events for value in event.summary.value if value.tag == "loss"] == [0, 1]


@pytest.mark.parametrize("tail", ["", '{"st', '{"step": 5, "env_', "\0\0\0"])
def test_metrics_are_cut_from_the_end(tmp_path, tail):
    path = tmp_path / "metrics.jsonl"
    lines = [json.dumps({"step": step, "env_steps": 0, "pad": "x" * 10**4}) + "\n" for step in range(300)]
    path.write_text("".join([*lines[:298], "a note\n", *lines[298:], tail]))
    tracemalloc.start()
    assert rewind.rewind_metrics(path, 295) == 295
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert path.read_text() == "".join([*lines[:296], "a note\n"]) and peak < 300_000
