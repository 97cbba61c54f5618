"""A long run's tasks keep nothing of the calls that they have served."""

import json
import platform
import sys

import pytest

from tests.helpers import Process

CALLS = 150
BUSY = f"""
import ctypes, json, os, pathlib, psutil, sys, threading, time
import tfdist
from tests import toy

class Heap(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]

folder, mallinfo = pathlib.Path(__file__).parent, ctypes.CDLL(None).mallinfo2
mallinfo.restype = Heap

def tell_heap():
    while True:
        time.sleep(0.05)
        with (folder / psutil.Process().name()).open("a") as file:
            print(mallinfo().in_use, file=file)

def heap(task):
    time.sleep(0.2)
    return int((folder / f"tfdist-{{task}}").read_text().split()[-2])

class Busy(toy.Toy):
    def step(self, session):
        for _ in range({CALLS}):
            session.wait([session.submit("collect"), *session.submit_each("collect")])
            session.read("count")
        print("heap", json.dumps([heap("ps0"), heap("worker0")]), flush=True)
        return tfdist.Report()

os.register_at_fork(after_in_child=lambda: threading.Thread(target=tell_heap, daemon=True).start())
tfdist.main(Busy)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it asks glibc for the size of the heap")
def test_results_that_the_chief_fetches_leave_nothing_on_the_ps_or_a_worker(tmp_path):
    (tmp_path / "busy.py").write_text(BUSY)
    argv = [sys.executable, tmp_path / "busy.py", f"--run_dir={tmp_path}/run", "--num_workers=1", "--steps=2"]
    with Process(argv, tmp_path / "log.txt", fork=True) as process:
        assert process.wait() == 0, process.output
    warm, later = (json.loads(line[5:]) for line in process.output.splitlines() if line.startswith("heap "))
    # A fetch by `numpy()` leaves 3,000 bytes. gRPC's pool of waiting calls is bounded, but still settling.
    assert all(after - before < 1500 * CALLS for before, after in zip(warm, later, strict=True)), (warm, later)
