"""Where a run says that its time went, on a worker whose every phase is a sleep of known length."""

import re
import time

import numpy as np
import pytest

import tfdist
from tests.helpers import events
from tests.training.levels import Levels
from tests.training.test_steering import Playing
from tfdist import rl
from tfdist.training.time_shares import TimeShares

NAP = 0.02


class Sleeper(tfdist.Worker):
    """A unit simulates for 4 naps, acts for 2 and learns for 1. The first one also compiles, for 25."""

    def __init__(self, config, context):
        super().__init__(config, context)
        self.collector = rl.Collector(rl.EnvList([Levels(sleep=NAP), Levels(sleep=NAP)], [0, 1]), self.policy)
        self.naps = 26

    def policy(self, seen):
        time.sleep(NAP)
        return rl.Decision(np.zeros(len(seen.rows), int))

    def learn(self, peers=None):
        self.collector.collect(2)
        time.sleep(self.naps * NAP)
        self.naps = 1
        if peers:
            time.sleep(6 * NAP * peers.rank)
            peers.sum(np.zeros(1))
        return {"steps": 1, "episodes": [], "scalars": {}}


class Asynchronous(Playing):
    worker_class, last_step = Sleeper, 18


class Synchronous(Playing):
    """The second worker learns for 6 more naps, for which the first waits. Then both wait for the chief, for 2."""

    worker_class, last_step = Sleeper, 8

    def step(self, session):
        session.wait(session.submit_each("learn", with_peers=True))
        time.sleep(2 * NAP)
        return tfdist.Report()


@pytest.mark.parametrize(
    ("system", "threads", "naps"), [(Asynchronous, 3, [4, 2, 1, 0]), (Synchronous, 2, [4, 2, 4, 5])]
)
def test_the_shares_are_those_of_the_sleeps_and_leave_out_the_start_up(tmp_path, capsys, system, threads, naps):
    tfdist.learn(system, run_dir=tmp_path, num_workers=0, num_threads=threads)
    expected = dict(zip(("simulating", "acting", "learning", "waiting"), np.divide(naps, sum(naps)), strict=True))
    shown = {phase: int(percent) / 100 for percent, phase in re.findall(r"(\d+)% (\w+)", capsys.readouterr().out)}
    written = {phase: events(tmp_path).Scalars(f"time/{phase}")[-1].value for phase in expected}
    assert shown == pytest.approx(expected, abs=0.08) and written == pytest.approx(shown, abs=0.011)
    assert (sum(shown.values()), sum(written.values())) == pytest.approx((1, 1))


def test_unmarked_work_evaluations_and_a_run_that_is_all_start_up_are_named():
    times = TimeShares(is_marked=False)
    assert times.describe() == ""
    times.add({"learning": 1.0}, is_start_up=True)
    assert times.take_recent() == {} and times.describe().startswith("100% working, 0% waiting (with compiling")
    times.note_evaluation(1.0)
    times.add({"learning": 1.0, "waiting": 2.0}, is_start_up=False)
    times.take_recent()
    assert times.describe() == "34% working, 33% evaluating, 33% waiting (after start-up)"
