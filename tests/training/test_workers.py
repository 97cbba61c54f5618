"""What a worker and its environment may do, and what is said when they fail, on threads."""

import collections
import multiprocessing
import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfdist
from tests.helpers import wait_until
from tests.toy import Counter, Toy
from tests.training.test_loop import saved, train
from tests.training.test_stopping import At, acting_at_step_3
from tfdist.cluster import executor, rpc
from tfdist.envs.factory import make_env


def with_worker(worker_class, **members):
    return type("Custom", (Toy,), {"worker_class": worker_class, **members})


class Mistaken(Counter):
    def collect(self):
        return {
            0: lambda: self.misspelt,
            1: lambda: np.ones(2) + np.ones(3),
            2: lambda: tf.ones(2) + tf.ones(3),
            3: lambda: {"cannot be sent": object()},
            4: self.refuse,
        }[self.config.seed]()

    def refuse(self):
        raise ValueError("the batch is empty")


@pytest.mark.parametrize("mistake", range(5))
def test_a_bug_in_a_worker_is_shown_and_not_retried(tmp_path, capsys, mistake):
    with pytest.raises(tfdist.TfdistError, match=r"(?s)worker \d failed:\nTraceback.*Error"):
        train(tmp_path, system=with_worker(Mistaken), seed=mistake)
    assert "Rebuilding" not in capsys.readouterr().err


def test_what_an_environment_raises_is_retried_whatever_it_is(tmp_path, capsys):
    class Cheating(Counter):
        def collect(self):
            with make_env("tfdist/Maze-v0") as env:
                env.reset()
                env.step(99)

    with pytest.raises(tfdist.TfdistError, match="max_env_restarts=1 is used up"):
        train(tmp_path, system=with_worker(Cheating), num_threads=1, units=1, max_env_restarts=1)
    assert capsys.readouterr().err.count("Rebuilding") == 1


class Simulator:
    def __init__(self, log):
        self.log = log
        self.note("built")

    def note(self, what):
        self.log.append((self, what, threading.current_thread()))

    def fail(self):
        return [][1]

    def close(self):
        self.note("closed")


def test_a_simulator_that_fails_in_a_constructor_is_shown_once_retried_and_closed(tmp_path, capsys):
    log = []

    class Unlucky(Counter):
        def __init__(self, config, context):
            super().__init__(config, context)
            simulator = context.closing(Simulator(log))
            if len(log) < 4:
                simulator.fail()

    train(tmp_path, system=with_worker(Unlucky), num_threads=1, steps=1)
    assert [what for _, what, _ in log] == ["built", "closed"] * 3
    err = capsys.readouterr().err
    assert (err.count("return [][1]"), err.count("Rebuilding")) == (1, 2)


@pytest.mark.parametrize("threads", [1, 3])
def test_an_environment_stays_on_one_thread_and_a_lone_one_on_the_main_thread(tmp_path, threads):
    log = []

    class Noting(Counter):
        def __init__(self, config, context):
            super().__init__(config, context)
            self.simulator = context.closing(Simulator(log))

        def collect(self):
            self.simulator.note("stepped")
            return super().collect()

    train(tmp_path, system=with_worker(Noting), num_threads=threads, steps=5, pause=0.002)
    used = collections.defaultdict(set)
    for simulator, _, thread in log:
        used[simulator].add(thread)
    assert [len(found) for found in used.values()] == [1] * threads
    assert sum(what == "closed" for _, what, _ in log) == threads
    assert (log[0][2] is threading.main_thread()) == (threads == 1)


class Unruly(Counter):
    """Does to its process what simulators do."""

    def __init__(self, config, context):
        super().__init__(config, context)
        os.chdir("/")
        signal.signal(signal.SIGTERM, signal.SIG_IGN if config.seed else signal.getsignal(signal.SIGTERM))

    def collect(self):
        if not self.config.seed:
            helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
            helper.start()
            helper.terminate()
            helper.join()
            assert helper.exitcode == -signal.SIGTERM
        return super().collect()


def test_an_environment_may_change_directory_fork_and_set_handlers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = signal.getsignal(signal.SIGTERM)
    train("forks", system=with_worker(Unruly), num_threads=1, steps=1, units=1)
    stop = At("after_run", lambda: signal.raise_signal(signal.SIGTERM))
    train("ignores", [stop], system=with_worker(Unruly), num_threads=1, steps=9, seed=1)
    assert (saved(tmp_path / "forks")[0], saved(tmp_path / "ignores")[0]) == (1, 3)
    assert (Path.cwd(), signal.getsignal(signal.SIGTERM)) == (tmp_path, before)
    with pytest.raises(tfdist.UserError, match="has the main thread with --num_threads=1"):
        train("threads", system=with_worker(Unruly))


def test_the_seed_covers_the_global_generators_and_the_callers_are_put_back(tmp_path):
    draws = []
    system = acting_at_step_3(lambda: draws.append((random.random(), np.random.random())))
    for run, seed in enumerate([1, 1, 2]):
        random.seed(run)
        np.random.seed(run)
        train(tmp_path / str(run), system=system, steps=4, seed=seed)
        assert (random.random(), np.random.random()) == (random.Random(run).random(), np.random.RandomState(run).rand())
    assert draws[0] == draws[1] and not set(draws[0]) & set(draws[2])


def test_a_hung_worker_is_named_while_the_others_train_on(tmp_path, monkeypatch):
    said, released = [], threading.Event()

    class Hanging(Counter):
        def collect(self):
            time.sleep(0.002)
            if self.context.index == 1:
                released.wait()

    def step(system, session):
        session.stream(lambda: session.submit("collect"))
        if any("worker 1," in line for line in said):
            released.set()
            session.request_stop()
        return tfdist.Report()

    monkeypatch.setattr(executor, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(executor.log, "info", said.append)
    train(tmp_path, system=with_worker(Hanging, step=step, iterations=False), max_seconds=5)
    assert wait_until(lambda: [line for line in said if "worker 1," in line and " in collect, at " in line], 0)


def test_a_message_over_2_gib_is_refused():
    rpc.require_fit(2**31 - 2**21, "a result")
    with pytest.raises(tfdist.UserError, match=r"a result would be 3\.0 GiB"):
        rpc.require_fit(3 * 2**30, "a result")
