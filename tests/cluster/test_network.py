"""Asking tasks whether they are there."""

import os
import threading

from tfdist.cluster import network


def test_no_thread_is_still_ending_when_the_probes_return(monkeypatch):
    """The supervisor forks next. About one child in 200 then hung on a lock that such a thread held."""
    threads = set()

    def probe(task, private, probe=network.probe):
        threads.add(str(threading.get_native_id()))
        return probe(task, private)

    monkeypatch.setattr(network, "probe", probe)
    tasks = [network.Task("ps", index, "localhost", port) for index, port in enumerate(network.free_ports(4))]
    for _ in range(300):
        threads.clear()
        answers = network.probe_all(tasks)
        assert threads.isdisjoint(os.listdir("/proc/self/task"))  # noqa: PTH208
        assert threads
        assert list(answers) == tasks
