"""Child processes that start quickly, have a name in `ps`, and never outlive their parent."""

import collections
import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType
from typing import NoReturn

import psutil

from tfdist.cluster import tensorflow_setup
from tfdist.cluster.config import RESTART_WINDOW_SECONDS
from tfdist.console import say
from tfdist.errors import TfdistError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
LEAVE_SIGNAL = signal.SIGUSR1  # From a supervisor to its child.
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15


def start(name: str, function: Callable[[], int]) -> BaseProcess:
    """Runs `function` in a child whose exit status is its result.

    A fork shares the imported TensorFlow, which saves seconds and most of a task's memory. The child starts with the
    stop and leave signals blocked, until it enters `handling`.
    """
    can_fork = sys.platform == "linux" and not tensorflow_setup.has_started()
    process_class = (
        multiprocessing.get_context("fork").Process if can_fork else multiprocessing.get_context("spawn").Process
    )
    process = process_class(target=_child_main, args=(name, function, os.getpid()), name=name)
    if can_fork:
        gc.freeze()  # Or the child's first collection would touch, and so copy, every shared page.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP_SIGNALS, LEAVE_SIGNAL])
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process


def _child_main(name: str, function: Callable[[], int], parent: int) -> NoReturn:
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        libc.prctl(_PR_SET_NAME, name.encode()[:15])
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    tensorflow_setup.quiet_tensorflow()
    run_and_exit(function)


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def run_and_exit(function: Callable[[], int]) -> NoReturn:
    """Ends the process with `function`'s result. TensorFlow's servers cannot shut down, so a normal exit would hang."""
    status = 1
    try:
        status = function()
    except TfdistError as error:
        status = error.exit_status
        say(f"tfdist: {error}")
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def send(process: BaseProcess, number: signal.Signals) -> None:
    """Signals a child if it is still running."""
    if process.pid is not None and process.is_alive():
        os.kill(process.pid, number)


def is_stopped(process: BaseProcess) -> bool:
    """Whether a child is frozen by a signal."""
    try:
        return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def end(process: BaseProcess, patience: float = 0.0) -> None:
    """Gives a child `patience` seconds to leave, then kills it."""
    if patience:
        send(process, LEAVE_SIGNAL)
        process.join(patience)
    process.kill()
    process.join()


def describe_exit(status: int | None) -> str:
    """How a child ended, in words."""
    return f"was killed by {signal.Signals(-status).name}" if status and status < 0 else f"exited with status {status}"


@contextlib.contextmanager
def handling(handler: Callable[[int], None], *numbers: signal.Signals) -> Iterator[None]:
    """Calls `handler` for these signals inside the block. Off the main thread, where Python cannot, it does nothing."""

    def call(number: int, _: FrameType | None) -> None:
        handler(number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, call) for number in numbers} if on_main_thread else {}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, old in previous.items():
            signal.signal(number, old)


def start_reaper() -> subprocess.Popen[bytes]:
    """Starts a small process that kills this one's descendants, such as simulators, once this one is dead."""
    script = Path(__file__).with_name("reaper.py")
    return subprocess.Popen(
        [sys.executable, "-P", str(script), str(os.getpid())],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def release_free_memory() -> None:
    """Hands freed heap back to the system, where the C library can. XLA's compiler leaves hundreds of megabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class RestartBudget:
    """Allows so many restarts in any ten minutes: a crash loop ends, and a week-long run survives the odd fault."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._times: collections.deque[float] = collections.deque()

    def take(self) -> bool:
        """Counts a restart, if one is left."""
        now = time.monotonic()
        while self._times and now - self._times[0] > RESTART_WINDOW_SECONDS:
            self._times.popleft()
        if len(self._times) >= self._limit:
            return False
        self._times.append(now)
        return True
