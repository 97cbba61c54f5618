"""What reaches a run from outside: a signal that ends it, or a suspension that must not count as training."""

import concurrent.futures
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from tfdist.cluster import host
from tfdist.errors import Abandoned, DisconnectedError
from tfdist.process import signals

_GRACE_SECONDS = 2.0
_SECOND_SIGNAL_SECONDS = 0.5
_TICK_SECONDS = 0.2
_LONGEST_GAP_SECONDS = 1.0
_GIVE_UP = signal.SIGIO  # Not a signal that stops a run, since an environment may have taken those over.


class Interruption:
    """A request to save and leave. The step in progress has a moment to finish, and is then abandoned.

    Attributes:
        restart: A new coordinator will go on with the run.
        signalled: The first signal that has asked the run to stop.
    """

    def __init__(self) -> None:
        self.restart = False
        self.signalled: int | None = None
        self._deadline: float | None = None
        self._overdue: list[threading.Event] = []  # One for each open `giving_up`.
        self._is_shielded = False
        self._handlers = contextlib.ExitStack()
        # A lone worker runs on this very thread, which only another signal can take back from a long unit.
        self._reminder = threading.Timer(_GRACE_SECONDS, signal.pthread_kill, [threading.get_ident(), signal.SIGTERM])

    def request(self, restart: bool = False) -> None:
        self.restart = restart and (self.restart or not self.requested)
        self._deadline = self._deadline or time.monotonic() + _GRACE_SECONDS

    @property
    def requested(self) -> bool:
        return self._deadline is not None

    def check(self) -> None:
        """Raises `Abandoned` once the moment has passed."""
        is_late = self._deadline is not None and time.monotonic() >= self._deadline
        if is_late or any(overdue.is_set() for overdue in self._overdue):
            raise Abandoned

    @contextlib.contextmanager
    def giving_up(self, is_overdue: Callable[[], bool]) -> Iterator[threading.Event]:
        """Raises `Abandoned` in the block once `is_overdue`, which another thread asks. Gives whether it was.

        That is done by `check`, and failing that by a signal, which only the main thread can take.
        """
        overdue, done, caller = threading.Event(), threading.Event(), threading.current_thread()

        def watch() -> None:
            while not done.wait(_TICK_SECONDS):
                if overdue.is_set():
                    if caller is threading.main_thread() and caller.ident:
                        signal.pthread_kill(caller.ident, _GIVE_UP)
                    return
                if is_overdue():
                    overdue.set()

        def on_signal(_: int) -> None:
            if not self._is_shielded:
                self.check()

        watcher = threading.Thread(target=watch, daemon=True)
        with contextlib.nullcontext() if self._overdue else signals.handling(on_signal, [_GIVE_UP]):
            self._overdue.append(overdue)
            watcher.start()
            try:
                yield overdue
            finally:
                self._overdue.remove(overdue)
                done.set()
                watcher.join()

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """`giving_up` does not break into this block."""
        self._is_shielded = True
        try:
            yield
        finally:
            self._is_shielded = False

    def wait(self, futures: Iterable[Future[Any]], every: bool) -> set[Future[Any]]:
        """Waits for all futures, or the first. Gives up soon after a request."""
        futures = set(futures)
        until = concurrent.futures.FIRST_EXCEPTION if every else concurrent.futures.FIRST_COMPLETED
        while True:
            done, pending = concurrent.futures.wait(futures, 0.1, until)
            # A worker's own error is the news, not that its peers have lost it.
            for future in sorted(done, key=lambda future: isinstance(future.exception(), DisconnectedError)):
                future.result()
            if not pending or (done and not every):
                return done
            self.check()

    def listen(self, numbers: Sequence[signal.Signals]) -> None:
        """Makes these signals requests, until `close`."""
        self._handlers.enter_context(signals.handling(self._on_signal, numbers))

    def close(self) -> None:
        """Gives the signals back."""
        if self.signalled:
            time.sleep(_SECOND_SIGNAL_SECONDS)  # A double Ctrl-C is one request, and must not hit the caller.
        self._reminder.cancel()
        if self._reminder.is_alive():
            self._reminder.join()
        self._handlers.close()

    def _on_signal(self, number: int) -> None:
        self.request(restart=number == signals.LEAVE)
        if number != signals.LEAVE and not self.signalled:
            self.signalled = number
            self._reminder.start()
        if host.is_at_work():
            self.check()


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
                # The ticks also stop while a long call holds Python's lock, but that uses the CPU.
                self._seconds += gap if gap < _LONGEST_GAP_SECONDS else min(gap, busy + _TICK_SECONDS)
            return self._seconds

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()

        def tick() -> None:
            while not done.wait(_TICK_SECONDS):
                self.read()

        self._last = time.monotonic(), time.process_time()
        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()
            self.read()
            self._last = None
