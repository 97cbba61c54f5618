"""Where an evaluation is played: in a process, on a thread, or on the caller's. Each gives up one that hangs."""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import queue
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tfdist.cluster import host, rpc, tensorflow_setup
from tfdist.cluster.membership import start_process
from tfdist.console import log, muted
from tfdist.errors import Abandoned, DisconnectedError
from tfdist.process import children, hangs, signals, watchdog
from tfdist.training.stop import StopState
from tfdist.training.system import System

SystemClass = type[System[Any]]
Work = Callable[[SystemClass], Any]  # It is pickled, and so gets the system's class as an argument.

_WHO = "The evaluation"
_LOOK_SECONDS = 0.2
_STALL_SECONDS = 30.0


class Attempt(NamedTuple):
    """What some work returned, or else why it did not: as one line, and as a traceback."""

    value: Any = None
    problem: str = ""
    trace: str = ""
    has_hung: bool = False


class Patience(NamedTuple):
    """How long work may go without progress: `--step_timeout`, but not for long once `--max_seconds` has passed."""

    step_timeout: float | None
    is_late: Callable[[], bool]


class _StallWatch:
    """Watches the thread that does the work. It says when that has stalled for a while, before it counts as hung."""

    def __init__(self, step_timeout: float | None) -> None:
        self._watch = watchdog.Watch(step_timeout)
        self._has_told = False

    def hung_call(self, thread: int | None, is_late: bool) -> watchdog.Call | None:
        if (call := self._watch.look().get(thread or 0)) is None:
            return None
        is_stalled = call.seconds > max(_STALL_SECONDS, 2 * watchdog.history().get(call.name, 0))
        if call.has_hung or (is_stalled and is_late):
            return call
        if is_stalled and not self._has_told:
            self._has_told = True
            log.info(f"Still waiting for the evaluation, after {call.seconds:.0f} s at {call.place}.")
        return None


def _hung(call: watchdog.Call) -> Attempt:
    return Attempt(problem=f"it {call}", has_hung=True)


def _attempt(system: SystemClass, work: Work) -> Attempt:
    # A user's own evaluation is timed as a whole, since it may call a simulator that tfdist has not wrapped.
    name = None if system.evaluate.__module__.startswith("tfdist.") else "its system's evaluate"
    try:
        with muted(), watchdog.timed(name):
            return Attempt(work(system))
    except watchdog.HungError as error:
        return _hung(error.call)
    except (Exception, SystemExit) as error:
        return Attempt(problem=str(error) or type(error).__name__, trace=traceback.format_exc().rstrip())


def here(system: SystemClass, stop: StopState, patience: Patience, work: Work) -> Attempt:
    """Does the work on the main thread, where a lone worker's environments run too."""
    stalls, thread, hung = _StallWatch(patience.step_timeout), threading.get_ident(), []

    def is_overdue() -> bool:
        if call := stalls.hung_call(thread, patience.is_late()):
            hung.append(call)
        return bool(hung)

    try:
        with host.at_work(), stop.giving_up(is_overdue):
            return _attempt(system, work)
    except Abandoned:
        if not hung:
            raise
        return _hung(hung[0])


def on_a_thread(system: SystemClass, patience: Patience, work: Work) -> Attempt:
    """Does the work on a new thread, which is left behind if it hangs."""
    future: concurrent.futures.Future[Attempt] = concurrent.futures.Future()

    def run() -> None:
        with contextlib.suppress(Abandoned):
            rpc.fulfil(future, functools.partial(_attempt, system, work))

    stalls, thread = _StallWatch(patience.step_timeout), threading.Thread(target=run, daemon=True)
    thread.start()
    while not concurrent.futures.wait([future], _LOOK_SECONDS).done:
        if (call := stalls.hung_call(thread.ident, patience.is_late())) and watchdog.abandon(call):
            return _hung(call)
    return future.result()


class EvaluatorProcess:
    """Does the work in a child, which is replaced if it dies or hangs. Make this before TensorFlow starts.

    A process that has run TensorFlow cannot fork. So another child, which never runs it, forks each evaluator.
    """

    def __init__(self, system: SystemClass) -> None:
        self._pipe: Connection | None = None
        self._to_forker, far_end = multiprocessing.Pipe()
        with far_end:
            self._forker = start_process("tfdist-forker", functools.partial(_fork_evaluators, system, far_end))

    def __call__(self, patience: Patience, work: Work) -> Attempt:
        pipe = self._pipe = self._pipe or self._start(patience.step_timeout)
        with contextlib.suppress(EOFError, OSError):
            pipe.send(work)
            while not pipe.poll(_LOOK_SECONDS):  # The default limits follow from how long the workers' calls take.
                pipe.send(_Update(watchdog.history(), patience.is_late()))
        with contextlib.suppress(EOFError, OSError):
            return pipe.recv()
        self._pipe = None
        pipe.close()
        with self._reaching_the_forker():
            fate, has_hung = self._to_forker.recv()
        return Attempt(problem=f"the evaluator {fate}", has_hung=has_hung)

    def _start(self, step_timeout: float | None) -> Connection:
        pipe, far_end = multiprocessing.Pipe()
        with far_end, self._reaching_the_forker():
            self._to_forker.send(step_timeout)
            reduction.send_handle(self._to_forker, far_end.fileno(), 0)
        return pipe

    @contextlib.contextmanager
    def _reaching_the_forker(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):  # The next coordinator starts another.
            self._forker.wait(1)
            raise DisconnectedError(f"the process that starts evaluators {self._forker.fate}") from None


class _Update(NamedTuple):
    history: dict[str, float]
    is_late: bool


def _fork_evaluators(system: SystemClass, to_chief: Connection) -> int:
    """Starts a child for each pipe that it is sent, and says how that child ended. Both die with their parents."""
    with contextlib.suppress(EOFError):
        while True:
            step_timeout = to_chief.recv()
            with Connection(reduction.recv_handle(to_chief)) as pipe:
                child = start_process("tfdist-eval", functools.partial(_serve, system, step_timeout, pipe))
            while child.is_alive:
                child.wait(1)
            to_chief.send((child.fate, child.has_hung))
    return 0


def _serve(system: SystemClass, step_timeout: float | None, pipe: Connection) -> int:
    queued: queue.SimpleQueue[Work] = queue.SimpleQueue()
    thread, leave = threading.get_ident(), hangs.exiting(_WHO)

    def listen() -> None:
        stalls = _StallWatch(step_timeout)
        with contextlib.suppress(EOFError, OSError):
            while True:
                if not isinstance(message := pipe.recv(), _Update):
                    queued.put(message)
                    continue
                watchdog.learn(message.history)
                if call := stalls.hung_call(thread, message.is_late):
                    leave(thread, call)

    tensorflow_setup.claim_devices(cores=1, gpu=None)
    tensorflow_setup.one_blas_thread()
    children.tie_forks()
    threading.Thread(target=listen, daemon=True).start()
    # `listen` judges a hang. The reaper is for one that holds Python's lock, and for the simulators that are left.
    with signals.handling(lambda _: None, signals.STOP), hangs.watching(_WHO, step_timeout, lambda *_: None):
        while True:
            pipe.send(_attempt(system, queued.get()))
