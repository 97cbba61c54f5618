"""Units that run on each worker, and what the workers send each other in them."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import tfdist
from tests import toy
from tests.cluster.running import assert_gone, next_line, run_at, start_toy
from tfdist.cluster import collectives, shared_memory


def together(count, work):
    ends = [collectives.Rendezvous() for _ in range(count)]
    collectives.start_on_threads(ends)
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
def test_large_sums_go_through_shared_memory_only_if_all_workers_can_reach_it(monkeypatch, count, is_one_remote):
    sizes, sent = [20_000, 300_001, 3, 300_001, 20_000, 20_000], []
    arrays = [np.random.default_rng(size + n).normal(size=(count, size)).astype("f") for n, size in enumerate(sizes)]
    all_to_all, real_map, refusals = collectives.Rendezvous.all_to_all, shared_memory._map, [None] * is_one_remote
    monkeypatch.setattr(shared_memory, "_map", lambda *address: refusals.pop() if refusals else real_map(*address))
    monkeypatch.setattr(collectives.Rendezvous, "all_to_all", lambda us, x: sent.extend(x) or all_to_all(us, x))

    for totals in together(count, lambda us: [us.sum(each[us.rank]) for each in arrays]):
        for total, each in zip(totals, arrays, strict=True):  # No later sum has overwritten an earlier one.
            np.testing.assert_array_equal(total, functools.reduce(np.add, each))
    assert (max(map(len, sent)) > 1000) == is_one_remote


def test_a_sum_needs_no_shared_memory(monkeypatch):
    monkeypatch.setattr(os, "memfd_create", mock.Mock(side_effect=PermissionError), raising=False)
    assert [set(total) for total in together(2, lambda us: us.sum(np.ones(20_000)))] == [{2}, {2}]


def test_a_worker_maps_no_file_but_the_one_that_its_peer_made(tmp_path):
    (tmp_path / "secret").write_text("words")
    with (tmp_path / "secret").open() as file:
        assert shared_memory._map(os.getpid(), file.fileno(), "tfdist-0") is None
    assert shared_memory._map(2**22 + 1, 3, "tfdist-0") is None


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
