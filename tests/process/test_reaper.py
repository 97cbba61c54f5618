"""What a killed process leaves behind."""

import contextlib
import subprocess
import sys

import psutil
import pytest

PARENT = """
import os, signal, subprocess, sys, time
from tfdist.process import hangs

def start(**options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    print(subprocess.Popen(["sleep", "60"], start_new_session=True, **quiet, **options).pid, flush=True)

with hangs.watching("parent", None, print):
    if sys.argv[1] == "old, without variables":
        start(env={})
        time.sleep(3)
    else:
        start()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("child", ["just started", "old, without variables"])
def test_a_child_ends_with_its_killed_parent_and_a_stranger_does_not(child):
    with subprocess.Popen(["sleep", "60"]) as stranger:
        # This returns once the reaper has ended, since that holds the standard error open.
        pid = int(subprocess.run([sys.executable, "-c", PARENT, child], capture_output=True, timeout=30).stdout)
        survived = stranger.poll() is None
        stranger.kill()
    assert survived
    with contextlib.suppress(psutil.NoSuchProcess):
        orphan = psutil.Process(pid)
        psutil.wait_procs([orphan], timeout=1)
        assert orphan.status() == psutil.STATUS_ZOMBIE
