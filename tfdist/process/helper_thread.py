"""A thread that does a worker's jobs, for a simulator that must always be called from the thread that built it."""

import concurrent.futures
import contextlib
import contextvars
import queue
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from tfdist.process import watchdog

T = TypeVar("T")

_LAST_JOB_SECONDS = 5.0
_LOOK_SECONDS = 0.1


class HelperThread:
    """Does jobs one at a time, in order. The watchdog reports their calls as those of the thread that gave them.

    Unlike the thread of a `ThreadPoolExecutor`, it can be left behind if it hangs: its job then fails with
    `watchdog.HungError`, and Python does not wait for it at exit.

    Attributes:
        opened: Whatever a job puts here is closed on this thread, by `close_all`.
    """

    def __init__(self) -> None:
        self.opened = contextlib.ExitStack()
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._is_closing = self._has_hung = False
        self._thread = threading.Thread(target=self._serve, name="environment", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[..., T], *arguments: Any) -> Future[T]:
        """Queues a job, which sees the caller's context variables. A job that the thread gives itself runs at once."""
        future: Future[T] = Future()
        if threading.current_thread() is self._thread:
            future.set_result(job(*arguments))
            return future
        owner, context = threading.get_ident(), contextvars.copy_context()

        def fail(error: BaseException) -> None:
            with contextlib.suppress(concurrent.futures.InvalidStateError):  # A hung job may still end, much later.
                future.set_exception(error)

        def on_hang(error: watchdog.HungError) -> None:
            self._has_hung = True
            fail(error)

        def run() -> None:
            try:
                with watchdog.working_for(owner, on_hang):
                    future.set_result(context.run(job, *arguments))
            except BaseException as error:
                fail(error)

        self._jobs.put(run)
        return future

    def _serve(self) -> None:
        while not self._is_closing:
            self._jobs.get()()

    def _close(self) -> None:
        self._is_closing = True
        self.opened.close()


def first_done(futures: Collection[Future[T]]) -> set[Future[T]]:
    """Waits until at least one is done, and returns all that are."""
    with watchdog.timed(None):  # The helpers' calls are timed, and the end of this wait counts as progress.
        return concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_COMPLETED).done


def results(futures: Sequence[Future[T]]) -> list[T]:
    """The results in order. A failure is raised as soon as it happens, although other jobs may still be running."""
    waiting = {future for future in futures if not future.done() or future.exception()}
    while waiting:
        for future in first_done(waiting):
            future.result()
            waiting.remove(future)
    return [future.result() for future in futures]


def close_all(threads: Sequence[HelperThread]) -> None:
    """Closes what the threads have opened, all at once, and ends them.

    A thread that is still in the middle of a job gets a few seconds. After that nobody waits for it, and it closes its
    own whenever the job ends.
    """
    closings, deadline = [thread.submit(thread._close) for thread in threads], time.monotonic() + _LAST_JOB_SECONDS
    with watchdog.timed(None):
        for thread, closing in zip(threads, closings, strict=True):
            while not (closing.done() or thread._has_hung) and (thread._is_closing or time.monotonic() < deadline):
                concurrent.futures.wait([closing], _LOOK_SECONDS)
    for closing in closings:
        if closing.done():
            closing.result()
