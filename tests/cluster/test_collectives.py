"""Units that run on each worker, and what the workers send each other in them."""

import functools
import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest

import tfdist
from tests import toy
from tests.cluster.running import assert_gone, next_line, run_at, start_toy
from tfdist.cluster import collectives
from tfdist.cluster.shared_memory import SharedShards


def together(count, work, may_share=False):
    ends = [collectives.Rendezvous() for _ in range(count)]
    collectives.start_on_threads(ends)
    for rendezvous in ends:
        rendezvous.may_share = may_share
    with ThreadPoolExecutor(count) as pool:
        try:
            everyone = [collectives.Peers(rank, count, rendezvous) for rank, rendezvous in enumerate(ends)]
            return list(pool.map(work, everyone, timeout=60))
        finally:
            for rendezvous in ends:
                rendezvous.close()


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("shape", [(), (3,), (7, 101)])
def test_sums_and_messages_of_any_size_arrive_whole(monkeypatch, count, shape):
    monkeypatch.setattr(collectives, "_SHARD_BYTES", 1000)
    monkeypatch.setattr(collectives, "_DIRECT_BYTES", 100)
    arrays = [np.array(x) for x in np.random.default_rng(0).normal(size=(count, *shape)).astype(np.float32)]
    results = together(count, lambda us: (us.sum(arrays[us.rank]), us.gather({"x": arrays[us.rank]})))
    for total, _ in results:
        np.testing.assert_array_equal(total, functools.reduce(np.add, arrays))
    np.testing.assert_array_equal([part["x"] for part in results[0][1]], arrays)
    assert [gathered for _, gathered in results[1:]] == [None] * (count - 1)


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("is_one_remote", [False, True])
def test_sums_go_through_shared_memory_only_if_all_workers_can_reach_it(monkeypatch, count, is_one_remote):
    sizes, sent = [20_000, 300_001, 3, 300_001, 20_000, 20_000], []
    arrays = [np.random.default_rng(size + n).normal(size=(count, size)).astype("f") for n, size in enumerate(sizes)]
    all_to_all, reach, is_remote = collectives.Rendezvous.all_to_all, SharedShards._reach, iter([is_one_remote])
    monkeypatch.setattr(
        SharedShards, "_reach", lambda *given: reach(*given[:-1], -1 if next(is_remote, 0) else given[-1])
    )
    monkeypatch.setattr(collectives.Rendezvous, "all_to_all", lambda us, x: sent.extend(x) or all_to_all(us, x))

    for totals in together(count, lambda us: [us.sum(each[us.rank]) for each in arrays], may_share=True):
        for total, each in zip(totals, arrays, strict=True):  # No later sum has overwritten an earlier one.
            np.testing.assert_array_equal(total, functools.reduce(np.add, each))
    assert (max(map(len, sent)) > 1000) == is_one_remote


def test_a_sum_needs_no_shared_memory(monkeypatch):
    monkeypatch.setattr(os, "memfd_create", mock.Mock(side_effect=PermissionError), raising=False)
    assert [set(total) for total in together(2, lambda us: us.sum(np.ones(20_000)), True)] == [{2}, {2}]


def test_a_worker_opens_no_file_but_those_that_its_peer_made(tmp_path):
    (tmp_path / "secret").write_text("words")
    shared = SharedShards(1)
    pid, name, memory, (pipe,) = shared._offer(1)
    shared._reach(pid, name, memory, pipe)
    with (tmp_path / "secret").open() as file:
        secret = file.fileno()
        for address in [(pid, name, secret, pipe), (pid, name, memory, secret), (2**22 + 1, name, memory, pipe)]:
            with pytest.raises(FileNotFoundError):
                shared._reach(*address)


@pytest.mark.parametrize("loss", ["its process ends", "the rounds end"])
def test_a_worker_that_waits_at_shared_memory_notices_a_loss_and_leaves_nothing_open(loss):
    def work(us):
        ends[us.rank] = us._rendezvous
        us.sum(np.ones(3))
        if us.rank == 1:
            while not ends[0].is_waiting or not first_is_done.is_set():
                time.sleep(0.01)
            return setattr(us._rendezvous, "shared", None) if loss == "its process ends" else ends[0].close()
        first_is_done.set()
        with pytest.raises(collectives.PeersLost):
            us.sum(np.ones(3))
        us._rendezvous.shared = None

    ends, first_is_done, before = {}, threading.Event(), psutil.Process().num_fds()
    together(2, work, may_share=True)
    ends[1].shared = None
    gc.collect()
    assert psutil.Process().num_fds() <= before


def test_a_worker_may_change_its_array_as_soon_as_it_has_the_sum(monkeypatch):
    def work(us):
        total = us.sum(own := np.ones(3))
        own[:] = 100
        changed.set()
        return total.tolist()

    changed, added, is_slow = threading.Event(), collectives._added, iter([True])
    monkeypatch.setattr(collectives, "_added", lambda x: (next(is_slow, False) and changed.wait(10), added(x))[1])
    assert together(2, work) == [[2, 2, 2]] * 2


def test_every_worker_gets_the_unit_once(tmp_path):
    class Each(toy.Toy):
        def step(self, session):
            results = session.wait(session.submit_each("collect", reads=["count"]))
            seen.append([result["worker"] for result in results])
            return tfdist.Report()

    seen = []
    tfdist.train(Each, toy.Config.of(run_dir=str(tmp_path), num_workers=0, num_threads=3, steps=4))
    assert seen == [[0, 1, 2]] * 4


@pytest.mark.slow
def test_a_failure_costs_the_step_at_most_and_a_mistake_ends_the_run_with_its_own_message(tmp_path):
    def goes_on(phase):
        before = next_line(tmp_path, process, lambda line: line["workers"] == 3)
        run_at(tmp_path, phase, "raise OSError('the simulator broke')")
        after = next_line(tmp_path, process, lambda line: line["step"] > before["step"] + 20)
        assert not (tmp_path / f"trap.{phase}").exists()
        return after["chief"] == before["chief"]

    with start_toy(tmp_path, "--num_workers=3", "--each", "--pause=0.01") as process:
        assert goes_on("before_sum"), "a worker that has sent nothing yet can try again alone"
        assert not goes_on("between_sums")
        children = process.children()
        run_at(tmp_path, "before_sum", "raise tfdist.UserError('no such level')")
        assert process.wait() == 2
    assert "no such level" in process.output.splitlines()[-1]
    assert "WRONG" not in process.output
    assert_gone(children)
