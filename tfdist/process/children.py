"""Child processes that start quickly, have a name in `ps`, and never outlive their parent."""

import contextlib
import ctypes
import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from os import _exit  # Bound now, since `host.catching_exit` replaces the module's.
from typing import Any, NoReturn

import psutil
from tqdm import tqdm

from tfdist import console
from tfdist.errors import ReportedError, TfdistError
from tfdist.process import private_network, reaper, signals

HUNG_STATUS = 124  # As of the command `timeout`.
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_NO_RESULT = -1
_CAUSE_BYTES = 4096


class _Ending(ctypes.Structure):
    """How a child's function ended, in memory that its parent shares."""

    _fields_ = (("status", ctypes.c_int), ("cause", ctypes.c_char * _CAUSE_BYTES))


class Child:
    """Runs a function in a new process, with the stop and leave signals blocked until it handles them.

    A fork shares the imported TensorFlow, which saves seconds and most of a task's memory.
    """

    def __init__(
        self, name: str, function: Callable[[], int], network: private_network.PrivateNetwork | None, *, fork: bool
    ) -> None:
        entrance = network.entrance if network else None
        context: Any = multiprocessing.get_context("fork" if fork else "spawn")
        self._ending = context.RawValue(_Ending, _NO_RESULT)
        arguments = (name, function, os.getpid(), self._ending, entrance)
        self._process = context.Process(target=_child_main, args=arguments, name=name)
        with signals.blocked(), private_network.spawning_into(entrance):
            self._process.start()

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    @property
    def is_frozen(self) -> bool:
        try:
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return False

    @property
    def result(self) -> int | None:
        """The status that the function ended with. None while it runs, or if a signal or `os._exit` cut it short."""
        return None if self._ending.status == _NO_RESULT else self._ending.status

    @property
    def error(self) -> ReportedError:
        """The failure that the function ended with, which the child has printed."""
        return ReportedError(self._ending.status, self._ending.cause.decode(errors="replace"))

    @property
    def killed_by(self) -> signal.Signals | None:
        status = self._process.exitcode
        return signal.Signals(-status) if status and status < 0 else None

    @property
    def has_hung(self) -> bool:
        """Whether it was ended because a call took longer than `--step_timeout`."""
        return self.killed_by == reaper.HUNG or (self.result is None and self._process.exitcode == HUNG_STATUS)

    @property
    def fate(self) -> str:
        """How it ended, in words."""
        if self.has_hung:
            return "has hung"
        if self.killed_by:
            return f"was killed by {self.killed_by.name}"
        return f"exited {'abruptly ' if self.result is None else ''}with status {self._process.exitcode}"

    def send(self, number: signal.Signals) -> None:
        """Signals it, if it is still running."""
        if self.is_alive:
            os.kill(self._process.pid, number)

    def wait(self, seconds: float) -> None:
        """Returns when it has ended, or after that long."""
        self._process.join(seconds)

    def end(self, patience: float = 0.0) -> None:
        """Gives it `patience` seconds to leave, then kills it."""
        if patience:
            self.send(signals.LEAVE)
            self.wait(patience)
        self._process.kill()
        self._process.join()


def _child_main(
    name: str, function: Callable[[], int], parent: int, ending: _Ending, entrance: private_network.Entrance | None
) -> NoReturn:
    gc.freeze()  # Or the first collection would touch, and so copy, every page that is shared with the parent.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _prctl(_PR_SET_NAME, name.encode()[:15])
    tqdm.set_lock(threading.RLock())  # Its own is shared between forks, and one that is killed never releases it.

    def run() -> int:
        if entrance:
            private_network.join(entrance)
        threading.Thread(target=_follow, args=(parent,), daemon=True).start()
        return function()

    run_and_exit(run, ending)


def _prctl(option: int, value: int | bytes) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


def tie_forks() -> None:
    """Makes whatever this thread forks die with it, at once: a fork would keep the task's port and connections open."""
    parent, thread = os.getpid(), threading.get_ident()

    def tie() -> None:
        if (os.getppid(), threading.get_ident()) == (parent, thread):
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    os.register_at_fork(after_in_child=tie)


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    _exit(1)


def run_and_exit(function: Callable[[], int], ending: _Ending | None = None) -> NoReturn:
    """Ends the process with `function`'s status, which also goes into `ending`.

    TensorFlow's servers cannot shut down, so a normal exit would hang.
    """
    status, cause = 1, ""
    try:
        with console.surviving_closed_output():
            status, cause = _outcome_of(function)
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        if ending is not None:
            ending.cause = cause.encode(errors="replace")[:_CAUSE_BYTES]
            ending.status = status
        _exit(status)


def _outcome_of(function: Callable[[], int]) -> tuple[int, str]:
    """The exit status, and the cause of a failure."""
    try:
        return function(), ""
    except TfdistError as error:
        console.log.error(f"tfdist: {error}")
        return error.exit_status, str(error)
    except SystemExit as error:
        if isinstance(error.code, int | None):
            return (error.code or 0) % 256, ""
        console.log.error(str(error.code))
        return 1, str(error.code)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE, ""
    except BaseException as error:
        console.log.error(traceback.format_exc().rstrip())
        return 1, f"{type(error).__name__}: {error}"


def start_reaper(orders: reaper.Orders | None = None) -> subprocess.Popen[bytes]:
    """Starts a small process that, once this one is dead, kills its descendants, such as simulators."""
    orders = orders or reaper.Orders()
    return subprocess.Popen(
        [sys.executable, "-P", reaper.__file__, str(os.getpid()), json.dumps(orders)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=None if orders.who else subprocess.DEVNULL,
        pass_fds=[] if orders.memory is None else [orders.memory],
        start_new_session=True,
    )


def release_free_memory() -> None:
    """Hands freed heap back to the system, where the C library can. XLA's compiler leaves hundreds of megabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
