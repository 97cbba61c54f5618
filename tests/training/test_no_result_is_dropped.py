"""Time limits, evaluations, best checkpoints and hooks' attributes, when something hangs, stops or is lost."""

import collections
import dataclasses
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import tfdist
from tests.cluster.running import assert_gone, run_at
from tests.helpers import Process, events, metrics, wait_until
from tests.toy import Config, Toy, pass_through
from tests.training.test_loop import Terminate, saved, train
from tests.training.test_monitoring import evaluations
from tests.training.test_stopping import At, acting_at_step_3
from tfdist.cluster import thread_executor
from tfdist.process import watchdog
from tfdist.training import stop
from tfdist.training.hooks import evaluators


@pytest.fixture
def hang(monkeypatch):
    """A function that does not return before the test ends."""
    monkeypatch.setattr(stop, "_OVERTIME_SECONDS", 0.2)
    monkeypatch.setattr(stop, "_GRACE_SECONDS", 0.1)
    monkeypatch.setattr(thread_executor, "_CLOSING_SECONDS", 0.1)
    monkeypatch.setattr(watchdog, "_longest", {})
    released = threading.Event()
    yield released.wait
    released.set()


def scored(score, name="return"):
    """The toy system, with an evaluation that is `score(checkpoint)`."""
    evaluate = classmethod(lambda _, checkpoint, episodes, record=None: {name: score(checkpoint)})
    return type("Scored", (Toy,), {"evaluate": evaluate})


def evaluated(run_dir):
    return [line["step"] + 1 for line in evaluations(run_dir)]


@pytest.mark.parametrize(("where", "threads"), [("worker", 1), ("worker", 2), ("hook", 1)])
def test_max_seconds_ends_a_step_that_hangs(tmp_path, hang, capsys, where, threads):
    system, hooks = (acting_at_step_3(hang), []) if where == "worker" else (Toy, [At("before_run", hang)])
    train(tmp_path, steps=3)
    train(tmp_path, hooks, system, steps=9, num_threads=threads, max_seconds=0.1)
    assert "the step in progress is given up" in capsys.readouterr().err and saved(tmp_path)[0] == 3


@pytest.mark.parametrize("threads", [1, 2])
def test_a_hung_evaluation_is_given_up_and_the_last_has_a_second_try(tmp_path, hang, capsys, threads):
    hanging = {1, 3}

    def score(checkpoint):
        if checkpoint.step in hanging:
            hanging.remove(checkpoint.step)
            hang()
        return 1

    flags = {"steps": 3, "eval_every": 4, "step_timeout": 1, "max_env_restarts": 0}
    train(tmp_path, system=scored(score), num_threads=threads, **flags)
    assert evaluated(tmp_path) == [2, 3] and metrics(tmp_path)[-1]["eval/return"] == 1
    assert capsys.readouterr().err.count("is given up: it has made no progress") == 2


@pytest.mark.parametrize("threads", [1, 2])
def test_max_seconds_does_not_wait_for_a_hung_evaluation(tmp_path, hang, monkeypatch, capsys, threads):
    monkeypatch.setattr(evaluators, "_STALL_SECONDS", 0.2)
    train(tmp_path, steps=1)
    train(tmp_path, system=scored(lambda _: hang()), steps=9, eval_every=4, max_seconds=0, num_threads=threads)
    assert "is given up: it has made no progress" in capsys.readouterr().err


def test_a_run_is_saved_before_its_last_evaluation_and_a_later_launch_plays_that(tmp_path, hang, capsys):
    def stopped(checkpoint):
        on_disk.append((saved(tmp_path)[0], len(metrics(tmp_path))))
        signal.raise_signal(signal.SIGTERM)
        hang()

    on_disk = []
    train(tmp_path, system=scored(stopped), steps=3, eval_every=100, num_threads=1)
    assert (on_disk, evaluated(tmp_path)) == ([(3, 3)], []) and "Stopped at step 3" in capsys.readouterr().out
    for _ in range(2):
        train(tmp_path, system=scored(lambda checkpoint: checkpoint.arrays["a"][0]))
    assert evaluated(tmp_path) == [3] and tfdist.load_checkpoint(tmp_path / "best").step == 3
    assert [(point.step, point.value) for point in events(tmp_path).Scalars("eval/return")] == [(2, 3)]


def test_a_resume_makes_up_for_an_evaluation_that_was_waiting(tmp_path, hang):
    train(tmp_path, [Terminate()], scored(lambda _: hang()), steps=3, eval_every=8)
    train(tmp_path, system=scored(lambda _: 1))
    assert evaluated(tmp_path) == [2, 3]


def test_the_best_loss_is_the_lowest(tmp_path):
    train(tmp_path, system=scored(lambda checkpoint: abs(checkpoint.step - 2), "loss"), steps=4, eval_every=4)
    assert tfdist.load_checkpoint(tmp_path / "best").step == 2


def test_best_follows_a_task_that_only_a_users_evaluation_knows(tmp_path):
    system = scored(lambda checkpoint: checkpoint.settings["units"] - abs(checkpoint.step - 1) / 100)
    train(tmp_path, system=system, steps=2, units=4, eval_every=1)
    train(tmp_path, system=system, steps=3)
    assert tfdist.load_checkpoint(tmp_path / "best").step == 1
    train(tmp_path, system=scored(lambda checkpoint: checkpoint.settings["units"]), steps=4, units=1)
    assert [tfdist.load_checkpoint(tmp_path / name).step for name in ("best", "best.task1")] == [4, 1]


def test_best_belongs_to_the_present_environment_and_an_earlier_ones_comes_back(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Paid(Config):
        env_kwargs: str = ""

    def best_after(steps, pay):
        system = type("Paying", (scored(lambda _: pay),), {"config_class": Paid})
        train(tmp_path, system=system, steps=steps, env_kwargs=json.dumps({"pay": pay}), eval_every=99)
        return {path.stem: tfdist.load_checkpoint(path).step for path in tmp_path.glob("best*.index")}

    assert best_after(1, pay=10) == {"best": 1}
    assert best_after(1, pay=1) == {"best": 1}  # Nothing is trained, so nothing has changed.
    assert best_after(2, pay=1) == {"best": 2, "best.task1": 1}
    assert best_after(3, pay=10) == {"best": 1, "best.task1": 1, "best.task2": 2}


class Curve(tfdist.Hook):
    """Kills a worker after step 2, and the ps after step 4, which is never saved."""

    def __init__(self, folder):
        self.folder, self.counts = folder, collections.defaultdict(lambda: 0)

    def begin(self):
        self.steps, self.log = [], (self.folder / "steps.txt").open("a", buffering=1)

    def after_run(self, session, report):
        self.steps.append(session.step)
        self.counts[self] += 1
        print(session.step, file=self.log)
        if (name := {2: "worker", 4: "ps"}.get(session.step)) and not (self.folder / name).exists():
            (self.folder / name).touch()
            next(task for task in psutil.Process().parent().children() if name in task.name()).kill()
            time.sleep(600 if name == "ps" else 0)

    def end(self, session):
        self.log.close()
        self.log = None


@pytest.mark.slow
def test_a_cluster_keeps_a_hooks_attributes_and_replaces_a_hung_evaluator(tmp_path):
    run_at(tmp_path, "evaluating", "import ctypes; ctypes.PyDLL(None).sleep(600)")  # It holds Python's lock.
    with Process([sys.executable, __file__, tmp_path], tmp_path / "log", fork=True) as process:
        assert process.wait() == 0, process.output
    assert json.dumps([[1, 2, 3, 4, 5, 6], 6]) in process.output
    assert (tmp_path / "steps.txt").read_text().split().count("4") == 2
    assert "is given up: the evaluator has hung" in process.output and evaluated(tmp_path / "run") == [6]


DEADLOCKED = """
import ctypes, tfdist
from tests.training.test_stopping import acting_at_step_3
from tfdist.training import stop

def deadlock():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)

stop._OVERTIME_SECONDS = stop._RESCUE_SECONDS = 1
tfdist.main(acting_at_step_3(deadlock))
"""


@pytest.mark.slow
def test_max_seconds_ends_one_process_whose_environment_takes_no_signal(tmp_path):
    (tmp_path / "script.py").write_text(DEADLOCKED)
    flags = ["--num_workers=0", "--num_threads=1", "--max_seconds=3", f"--run_dir={tmp_path}/run"]
    with Process([sys.executable, tmp_path / "script.py", *flags], tmp_path / "log", fork=True) as process:
        assert process.wait() == 0, process.output
    assert saved(tmp_path / "run")[0] == 3 and "cannot be interrupted" in process.output


KILLED_CALLER = 'import tfdist; tfdist.learn("ppo", "CartPole-v1", num_workers=1)'


@pytest.mark.slow
def test_learn_leaves_no_folder_when_its_caller_and_its_interpreter_are_killed(tmp_path):
    (tmp_path / "script.py").write_text(KILLED_CALLER)
    with Process([sys.executable, "script.py"], tmp_path / "log", {"TMPDIR": str(tmp_path)}, tmp_path) as process:
        wait_until(lambda: list(tmp_path.glob("tfdist-*/job")), explain=lambda: process.output)
        children = wait_until(lambda: process.children()[1:] and process.children())
        os.killpg(process.pid, signal.SIGKILL)
    assert_gone(children)
    assert not list(tmp_path.glob("tfdist-*"))


if __name__ == "__main__":
    curve = Curve(folder := Path(sys.argv[1]))
    flags = {"steps": 6, "num_workers": 1, "eval_every": 100, "step_timeout": 5, "recovery_secs": 1000}
    system = scored(lambda _: pass_through("evaluating", folder) or 1)
    tfdist.train(system, Config.of(run_dir=str(folder / "run"), **flags), hooks=[curve])
    print(json.dumps([curve.steps, curve.counts[curve]]))
