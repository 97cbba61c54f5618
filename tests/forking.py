"""Python programs in processes of their own, forked from a server that has imported TensorFlow.

The import takes longer than most tests do. Tests of what a program does to its own process start a fresh interpreter.
"""

import contextlib
import ctypes
import functools
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])


@functools.cache
def _start_server():
    """From the repository's root. Elsewhere it would import another `tests`, such as the one that tf2onnx installs."""
    with contextlib.chdir(Path(__file__).parent.parent):
        multiprocessing.forkserver.ensure_running()


class Fork:
    """As much of `subprocess.Popen` as the tests use, for `python -m MODULE ...` and `python SCRIPT ...`."""

    def __init__(self, arguments, log, env, cwd, namespace):
        _start_server()
        self._process = _CONTEXT.Process(target=_run, args=(arguments, log, env, cwd or Path.cwd(), namespace))
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a fork", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _run(arguments, log, env, cwd, namespace):
    os.setsid()
    if namespace:
        with Path("/run/netns", namespace).open() as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup it is ignored, and tfdist would leave it so.
    with Path(log).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")
