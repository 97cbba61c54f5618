"""A hung environment costs its worker and not the run, and a slow one costs nothing."""

import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfdist
from tests.cluster import hanging
from tests.cluster.running import assert_one_curve, assert_saved_all, child_named, host_flags, next_line, run_at
from tests.helpers import Process, metrics, wait_until
from tests.helpers import tfdist as command
from tests.toy import Config
from tfdist.cluster import executor
from tfdist.cluster.membership import RestartBudget
from tfdist.process import children, watchdog

TINY_PPO = ["--hidden_sizes=8", "--num_envs=2", "--rollout_steps=16", "--batch_size=32", "--kernels=tensorflow"]


@pytest.fixture(autouse=True)
def fresh_watchdog(monkeypatch, tmp_path):
    monkeypatch.setenv("HANGING", str(tmp_path))
    for name, value in {"_longest": {}, "_limits": {}, "_floor": watchdog.FLOOR_SECONDS}.items():
        monkeypatch.setattr(watchdog, name, value)


def train(folder, system=hanging.Playing, **settings):
    settings = {"steps": 3, "num_workers": 0, "num_threads": 1, "step_timeout": 0.5} | settings
    tfdist.train(system, Config.of(run_dir=str(folder / "run"), control=str(folder), **settings))


def start(folder, *flags, name="log"):
    argv = [sys.executable, hanging.__file__, f"--run_dir={folder}/run", f"--control={folder}", "--pause=0.02", *flags]
    return Process(argv, folder / f"{name}.txt", fork=True)


def test_the_default_limit_follows_from_the_longest_call():
    assert [watchdog.default_limit(name) for name in ("step", "a unit")] == [600, float("inf")]
    watchdog.learn({"step": 0.01, "a unit": 0.01})
    assert [watchdog.default_limit(name) for name in ("step", "reset", "a unit")] == [60, 600, 600]
    watchdog.learn({"constructor": 20, "a unit": 70})
    assert [watchdog.default_limit(name) for name in ("step", "a unit")] == [200, 700]
    watchdog.be_patient()
    assert watchdog.default_limit("step") == 600


def test_a_suspension_makes_no_call_late(monkeypatch):
    watch, now = watchdog.Watch(step_timeout=5), time.monotonic()
    with watchdog.timed("step"):
        watch.look()
        monkeypatch.setattr(time, "monotonic", lambda: now + 86_400)
        assert watch.look()[threading.get_ident()].seconds == 1
    assert watchdog.history() == {"step": 600}


def test_a_loop_of_hangs_uses_up_the_restarts_however_long_each_takes(monkeypatch):
    budget, taken = RestartBudget(2), []
    for hours in range(1, 4):
        monkeypatch.setattr(time, "monotonic", lambda hours=hours: hours * 3600)
        taken.append(budget.take(hung_seconds=3600))
    assert taken == [True, True, False]


@pytest.mark.parametrize(
    ("threads", "phase"), [(1, "constructor"), (1, "step"), (2, "constructor"), (2, "reset"), (2, "collecting")]
)
def test_one_process_replaces_a_hung_worker(tmp_path, capsys, threads, phase):
    run_at(tmp_path, phase, hanging.RETRY)
    train(tmp_path, num_threads=threads, each=True)
    where = "its worker's collect" if phase == "collecting" else f"its environment's {phase}"
    assert (
        len(re.findall(rf"worker \d has made no progress .* in {where}, at <string>:2", capsys.readouterr().err)) == 1
    )
    assert_saved_all(tmp_path / "run")
    assert len(metrics(tmp_path / "run")) == 3


def test_a_lone_worker_is_replaced_when_a_thread_of_the_program_trains(tmp_path, capsys):
    run_at(tmp_path, "step", hanging.SLEEP)
    with ThreadPoolExecutor(1) as caller:
        caller.submit(train, tmp_path).result()
    assert "Rebuilding its environments" in capsys.readouterr().err and len(metrics(tmp_path / "run")) == 3


def test_a_hung_close_does_not_keep_a_finished_run(tmp_path, capsys):
    run_at(tmp_path, "close", hanging.SLEEP)
    train(tmp_path)
    assert "is left open" in capsys.readouterr().err


@pytest.mark.parametrize("threads", [1, 2])
def test_a_worker_that_hangs_too_often_saves_and_stops_the_run(tmp_path, threads):
    class Trapping(hanging.Playing):
        def step(self, session):
            if session.step == 2:
                run_at(tmp_path, "step", hanging.SLEEP)
            return super().step(session)

    with pytest.raises(tfdist.TfdistError, match="max_env_restarts=0 is used up"):
        train(tmp_path, Trapping, num_threads=threads, max_env_restarts=0)
    assert tfdist.load_checkpoint(tmp_path / "run").step == 2


def test_progress_and_waiting_for_peers_are_no_hang(tmp_path, capsys, monkeypatch):
    class Slow(hanging.Player):
        def share(self, peers):
            for _ in range(40 * peers.rank):
                time.sleep(0.05)
                self.env.reset()
            super().share(peers)

    monkeypatch.setattr(executor, "STALL_SECONDS", 0.9)
    train(
        tmp_path,
        type("Custom", (hanging.Playing,), {"worker_class": Slow}),
        num_threads=2,
        each=True,
        steps=1,
        step_timeout=1,
    )
    assert not re.search("no progress|Still waiting", capsys.readouterr().err)


def test_ppo_goes_on_after_hangs_in_finding_the_spaces_and_in_a_rollout(tmp_path):
    run_at(tmp_path, "constructor", hanging.SLEEP)
    run_at(tmp_path, "step", hanging.SLEEP)
    flags = ["--num_workers=0", "--num_threads=2", "--learners=all", "--total_steps=64", "--step_timeout=0.9"]
    result = command("ppo", "--env_name=tests.cluster.hanging:Hanging", f"--run_dir={tmp_path}/run", *TINY_PPO, *flags)
    assert "Starting again" in result.err and result.err.count("Rebuilding its environments") == 1
    assert "Finished at step 64" in result.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "status", "words"),
    [(hanging.IN_C, 1, "It is saved"), (hanging.HOLD_THE_LOCK, -signal.SIGALRM, "Running again resumes")],
)
def test_one_process_stops_where_nothing_can_interrupt(tmp_path, code, status, words):
    with start(tmp_path, "--num_workers=0", "--num_threads=1", "--step_timeout=1") as process:
        next_line(tmp_path, process)
        run_at(tmp_path, "step", code)
        assert process.wait() == status, process.output
        wait_until(lambda: words in process.output, 20, lambda: process.output)
    assert "has made no progress" in process.output
    if status == 1:
        assert_saved_all(tmp_path / "run")


@pytest.mark.slow
def test_a_local_cluster_outlives_hangs_and_a_suspension(tmp_path):
    with start(tmp_path, "--num_workers=2", "--each", "--step_timeout=2") as process:
        line = next_line(tmp_path, process)
        run_at(tmp_path, "step", "import signal; os.killpg(0, signal.SIGSTOP); time.sleep(0.3)")
        wait_until(lambda: not (tmp_path / "trap.step").exists())
        time.sleep(2.5)
        os.killpg(process.pid, signal.SIGCONT)
        assert next_line(tmp_path, process)["chief"] == line["chief"]

        for count, code in enumerate([hanging.IN_C, hanging.HOLD_THE_LOCK], start=1):
            run_at(tmp_path, "step", code)
            line = next_line(
                tmp_path, process, lambda now, old=line: now["chief"] != old["chief"] and now["workers"] == 2
            )
            named = re.findall(r"(worker \d) has made no progress", process.output)
            assert re.findall(r"(worker \d) at \S+ has hung; starting it again", process.output) == named
            assert len(named) == count
        process.popen.terminate()
        assert process.wait() == 0
    assert_one_curve(tmp_path / "run")


@pytest.mark.slow
def test_a_cluster_by_hand_goes_on_without_a_hung_worker_or_one_that_takes_no_calls(tmp_path):
    flags = [*host_flags(1, 3), "--each", "--job_name=worker"]
    folders = [tmp_path / name for name in ("hung", "deaf")]
    for folder in folders:
        folder.mkdir()
    with (
        start(tmp_path, *flags, "--job_name=ps", name="ps"),
        start(tmp_path, *flags, "--step_timeout=2") as chief,
        Process(
            [sys.executable, hanging.__file__, *flags, "--task_index=1"],
            tmp_path / "1.txt",
            {"HANGING": str(folders[0])},
            fork=True,
        ) as hung,
        Process(
            [sys.executable, hanging.__file__, *flags, "--task_index=2"],
            tmp_path / "2.txt",
            {"HANGING": str(folders[1])},
            fork=True,
        ),
    ):
        next_line(tmp_path, chief, lambda line: line["workers"] == 3)
        run_at(
            folders[1], "step", "from tfdist.cluster import host; host.WorkerHost.activity = lambda _: time.sleep(600)"
        )
        run_at(folders[0], "step", hanging.SLEEP)
        assert hung.wait() == children.HUNG_STATUS
        assert "worker 1 has made no progress for 2 s (--step_timeout) in its environment's step" in hung.output
        next_line(tmp_path, chief, lambda line: line["workers"] == 1)
        assert re.findall(r"(worker \d) at \S+ has not taken a call", chief.output) == ["worker 2"]
        chief.popen.terminate()
        assert chief.wait() == 0
    assert_one_curve(tmp_path / "run")


HOLD_BOTH_THREADS = """
from tfdist.process import watchdog
from tfdist.cluster import host
host.WorkerHost.activity = lambda _, note=Path(control, "asked").touch: note() or time.sleep(600)
with watchdog.timed(None):
    time.sleep(600)
"""


@pytest.mark.slow
def test_a_worker_that_a_new_coordinator_cannot_even_connect_to_is_replaced(tmp_path):
    with start(tmp_path, "--num_workers=2", "--step_timeout=2") as process:
        line = next_line(tmp_path, process)
        run_at(tmp_path, "step", HOLD_BOTH_THREADS)
        wait_until((tmp_path / "asked").exists)
        child_named(process, "chief").kill()
        next_line(tmp_path, process, lambda now: now["chief"] != line["chief"])
        assert process.output.count("has not taken a call") == 1
