"""Whether a run is to stop and why, how a step that does not end is given up, and the clock of the training time."""

import concurrent.futures
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from tfdist.cluster import host
from tfdist.console import log
from tfdist.errors import Abandoned, DisconnectedError
from tfdist.process import children, signals

_GRACE_SECONDS = 2.0
_OVERTIME_SECONDS = 15.0  # How long a step may go on after `--max_seconds`. Most end well within it.
_RESCUE_SECONDS = 10.0
_SECOND_SIGNAL_SECONDS = 0.5
_TICK_SECONDS = 0.2
_LONGEST_GAP_SECONDS = 1.0
_GIVE_UP = signal.SIGIO  # None of the stop signals, whose handlers an environment may have replaced.


class StopState:
    """All that one coordinator knows of why it is to stop.

    A run stops in one of two ways. It finishes, after the step in progress, when the budget or a hook says so. Or it is
    interrupted, by a signal, a closed output or the supervisor. Then the step has a moment to end, and is abandoned.

    Attributes:
        finished: The budget, a hook or the time limit has ended the run. An error takes that back.
        restart: It is interrupted only so that a new coordinator can go on.
        first_signal: The first signal that has asked the run to stop.
        time_limit: The training time at which `--max_seconds` has passed.
    """

    def __init__(self) -> None:
        self.finished = False
        self.restart = False
        self.first_signal: int | None = None
        self.time_limit: float | None = None
        self._deadline: float | None = None
        self._overdue: list[threading.Event] = []  # One for each open `giving_up`.
        self._is_shielded = False
        self._handlers = contextlib.ExitStack()
        # A lone worker runs its units on this thread. If one outlasts the grace, a second signal breaks into it.
        self._reminder = threading.Timer(_GRACE_SECONDS, signal.pthread_kill, [threading.get_ident(), signal.SIGTERM])

    def interrupt(self, restart: bool = False) -> None:
        """Asks the coordinator to save and leave. It restarts only if every interruption has asked for that."""
        self.restart = restart and (self.restart or not self.interrupted)
        self._deadline = self._deadline or time.monotonic() + _GRACE_SECONDS

    def extend_grace(self, seconds: float) -> None:
        """Gives an interrupted run at least so much longer, for work that saving needs."""
        if self._deadline is not None:
            self._deadline = max(self._deadline, time.monotonic() + seconds)

    @property
    def interrupted(self) -> bool:
        return self._deadline is not None

    def check(self) -> None:
        """Raises `Abandoned` if the step in progress has had its time."""
        is_late = self._deadline is not None and time.monotonic() >= self._deadline
        if is_late or any(overdue.is_set() for overdue in self._overdue):
            raise Abandoned

    @contextlib.contextmanager
    def giving_up(self, is_overdue: Callable[[], bool]) -> Iterator[threading.Event]:
        """Raises `Abandoned` in the block once `is_overdue`, which another thread polls. The event is then set.

        The next `check` raises it. If none comes soon, a signal's handler does, which works on the main thread only.
        """
        overdue, has_signalled, caller = threading.Event(), threading.Event(), threading.get_ident()

        def watch() -> None:
            if not overdue.is_set():
                if is_overdue():
                    overdue.set()
            elif caller == threading.main_thread().ident and not has_signalled.is_set():
                has_signalled.set()
                signal.pthread_kill(caller, _GIVE_UP)

        def on_signal(_: int) -> None:
            if not self._is_shielded:
                self.check()

        handling = contextlib.nullcontext() if self._overdue else signals.handling(on_signal, [_GIVE_UP])
        with handling, children.polling(_TICK_SECONDS, watch):
            self._overdue.append(overdue)
            try:
                yield overdue
            finally:
                self._overdue.remove(overdue)

    @contextlib.contextmanager
    def enforcing_time_limit(self, seconds: Callable[[], float], rescue: Callable[[], None]) -> Iterator[None]:
        """Gives up the block, and finishes the run, once the training time is well past `time_limit`.

        Args:
            seconds: Reads the training time.
            rescue: The last resort. Another thread calls it if the block goes on, in C code that takes no signal.
        """
        if (limit := self.time_limit) is None:
            yield
            return

        def is_overdue() -> bool:
            if overdue := seconds() >= limit + _OVERTIME_SECONDS:
                last_resort.start()
            return overdue

        last_resort = threading.Timer(_RESCUE_SECONDS, rescue)
        try:
            with self.giving_up(is_overdue) as overdue:
                yield
        except Abandoned:
            if not overdue.is_set():
                raise
            log.warning(f"--max_seconds passed {_OVERTIME_SECONDS:.0f} s ago, so the step in progress is given up.")
            self.finished = True
        finally:
            _cancel(last_resort)

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """`giving_up` does not break into this block."""
        self._is_shielded = True
        try:
            yield
        finally:
            self._is_shielded = False

    def wait(self, futures: Iterable[Future[Any]], every: bool) -> set[Future[Any]]:
        """Waits for all futures, or the first. Gives up soon after an interruption."""
        futures = set(futures)
        until = concurrent.futures.FIRST_EXCEPTION if every else concurrent.futures.FIRST_COMPLETED
        while True:
            done, pending = concurrent.futures.wait(futures, 0.1, until)
            # A worker's own error is raised before those of its peers, which only say that they have lost it.
            for future in sorted(done, key=lambda future: isinstance(future.exception(), DisconnectedError)):
                future.result()
            if not pending or (done and not every):
                return done
            self.check()

    def listen(self, numbers: Sequence[signal.Signals]) -> None:
        """Makes these signals interrupt the run, until `close`."""
        self._handlers.enter_context(signals.handling(self._on_signal, numbers))

    def close(self) -> None:
        """Gives the signals back."""
        if self.first_signal:
            time.sleep(_SECOND_SIGNAL_SECONDS)  # The second half of a double Ctrl-C must not hit the caller.
        _cancel(self._reminder)
        self._handlers.close()

    def _on_signal(self, number: int) -> None:
        self.interrupt(restart=number == signals.LEAVE)
        if number != signals.LEAVE and not self.first_signal:
            self.first_signal = number
            self._reminder.start()
        if host.is_at_work():
            self.check()


def _cancel(timer: threading.Timer) -> None:
    timer.cancel()
    if timer.is_alive():
        timer.join()


class AwakeClock:
    """Counts the seconds inside `running`, but for those that the process spends stopped, as after Ctrl-Z."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds = 0.0
        self._last: tuple[float, float] | None = None

    def read(self) -> float:
        with self._lock:
            if self._last is not None:
                (wall, cpu), self._last = self._last, (time.monotonic(), time.process_time())
                gap, busy = self._last[0] - wall, self._last[1] - cpu
                # A long gap is a suspension, unless the CPU was busy in it, as in a call that holds Python's lock.
                self._seconds += gap if gap < _LONGEST_GAP_SECONDS else min(gap, busy + _TICK_SECONDS)
            return self._seconds

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._last = time.monotonic(), time.process_time()
        try:
            with children.polling(_TICK_SECONDS, self.read):
                yield
        finally:
            self.read()
            self._last = None
