"""Every way of stopping a run in one process saves it, and says truthfully how it ended."""

import io
import os
import shutil
import signal
import sys
import time

import pytest
import tensorflow as tf

import tfdist
from tests.cluster.running import assert_one_curve
from tests.toy import Counter, Toy
from tests.training.test_loop import saved, train
from tfdist.training import stop


class At(tfdist.Hook):
    """Calls `action` in the hook's method `where`, once three steps are done."""

    def __init__(self, where, action):
        setattr(self, where, lambda session, *_: action() if session.step == 3 else None)


def acting_at_step_3(action):
    """The toy system, with a worker that calls `action` when three steps are done."""

    class Acting(Counter):
        def update(self, step):
            if step == 3:
                action()
            super().update(step)

    return type("Acts", (Toy,), {"worker_class": Acting})


@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_signal_saves_even_if_it_comes_twice(tmp_path, capsys, name):
    number = signal.Signals[name]
    before = signal.signal(number, signal.SIG_DFL)
    try:
        train(tmp_path, [At(where, lambda: signal.raise_signal(number)) for where in ("after_run", "end")])
        assert signal.getsignal(number) == signal.SIG_DFL
    finally:
        signal.signal(number, before)
    assert saved(tmp_path)[0] == 3
    assert "Stopped at step 3," in capsys.readouterr().out


def test_an_ignored_hangup_stays_ignored(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        train(tmp_path, [At("after_run", lambda: signal.raise_signal(signal.SIGHUP))], steps=5)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert saved(tmp_path)[0] == 5


@pytest.mark.parametrize(
    ("where", "action", "error"),
    [
        ("before_run", lambda: 1 / 0, ZeroDivisionError),
        ("after_run", lambda: sys.exit(3), SystemExit),
        ("after_run", lambda: tf.ones(2) + tf.ones(3), tf.errors.InvalidArgumentError),
        ("end", lambda: 1 / 0, ZeroDivisionError),
    ],
)
def test_a_failing_hook_saves_and_lets_the_others_end(tmp_path, where, action, error):
    ended = []
    with pytest.raises(error):
        train(tmp_path, [At(where, action), At("end", lambda: ended.append(1))], steps=3 if where == "end" else 9)
    assert (saved(tmp_path)[0], ended) == (3, [1])
    assert_one_curve(tmp_path)


@pytest.mark.parametrize(("leave", "words"), [(sys.exit, "SystemExit: 0"), (lambda n: os._exit(n), r"os._exit\(0\)")])
def test_an_environment_that_exits_is_an_error_that_saves(tmp_path, leave, words):
    with pytest.raises(tfdist.TfdistError, match=words):
        train(tmp_path, system=acting_at_step_3(lambda: leave(0)))
    assert saved(tmp_path)[0] == 3


def test_output_that_nobody_reads_saves_and_stops(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    with io.TextIOWrapper(io.FileIO(writer, "w")) as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        with pytest.raises(BrokenPipeError):
            train(tmp_path, [At("after_run", lambda: os.close(reader)), tfdist.LoggingHook()])
    assert saved(tmp_path)[0] == 3


def test_ctrl_c_takes_the_main_thread_back_from_a_hung_environment(tmp_path, monkeypatch):
    def hang():
        signal.raise_signal(signal.SIGINT)
        time.sleep(600)

    monkeypatch.setattr(stop, "_GRACE_SECONDS", 0.1)
    train(tmp_path, system=acting_at_step_3(hang), num_threads=1)
    assert saved(tmp_path)[0] == 3


def test_a_deleted_folder_is_noticed_and_another_in_its_place_is_left_alone(tmp_path):
    run_dir = tmp_path / "run"
    with pytest.raises(tfdist.TfdistError, match="run was deleted during the run"):
        train(run_dir, [At("before_run", lambda: shutil.rmtree(run_dir))])
    assert saved(run_dir) == [4]
    shutil.rmtree(run_dir)
    with pytest.raises(tfdist.TfdistError, match="deleted and made again"):
        train(run_dir, [At("before_run", lambda: (shutil.rmtree(run_dir), run_dir.mkdir()))])
    assert not list(run_dir.iterdir())
