"""What a process does about a call that `watchdog` finds hung.

Python cannot end a thread, so the remedies are few. A worker's process exits, and is started again. A main thread is
interrupted by a signal. Any other thread is left behind. If the call holds Python's lock, only the reaper can act.
"""

import contextlib
import json
import mmap
import os
import signal
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import NoReturn

from tfdist.console import log
from tfdist.process import children, reaper, signals, watchdog

_LOOK_SECONDS = 0.2

OnHang = Callable[[int, watchdog.Call], object]  # It is given the thread that waits for the call.


@contextlib.contextmanager
def watching(
    who: str, step_timeout: float | None, on_hang: OnHang, *, last_words: str = "", reaps: bool = True
) -> Iterator[None]:
    """Inside the block, another thread calls `on_hang` for as long as a call is overdue, and a reaper is running.

    Args:
        who: What messages call this process.
        step_timeout: The value of `--step_timeout`.
        on_hang: The remedy, which must not block.
        last_words: The reaper says them if the process dies.
        reaps: Whether the reaper then kills what the process had started.
    """
    watch = watchdog.Watch(step_timeout)

    def look() -> None:
        for thread, call in watch.look().items():
            if call.has_hung:
                on_hang(thread, call)

    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile())
        file.truncate(watchdog.SHARED_BYTES)
        stack.enter_context(watchdog.share(mmap.mmap(file.fileno(), 0)))
        mark = f"TFDIST_PARENT_{uuid.uuid4().hex}" if reaps else None
        orders = reaper.Orders(last_words, mark, who, step_timeout, file.fileno())
        process = children.start_python(reaper.__file__, os.getpid(), json.dumps(orders), pass_fds=[file.fileno()])
        stack.callback(stack.enter_context(process).kill)
        if mark:
            os.environ[mark] = "1"
            stack.callback(os.environ.pop, mark, None)
        stack.enter_context(children.polling(_LOOK_SECONDS, look))
        yield


def exiting(who: str) -> OnHang:
    """The remedy for a process that its supervisor will start again: it says where it hung, and exits."""

    def on_hang(_: int, call: watchdog.Call) -> NoReturn:
        log.warning(f"{who} {call}.")
        children.run_and_exit(lambda: children.HUNG_STATUS)

    return on_hang


@contextlib.contextmanager
def interrupting(step_timeout: float | None, otherwise: OnHang) -> Iterator[OnHang]:
    """Gives the remedy for the calling thread, whose hung call raises `watchdog.HungError`.

    Only the main thread takes signals, and C code may ignore them. Then `otherwise` is called, once, on a new thread.
    """
    caller, interrupted = threading.get_ident(), set()
    is_main, has_given_up = caller == threading.main_thread().ident, threading.Event()

    def on_hang(thread: int, call: watchdog.Call) -> None:
        if thread != caller or has_given_up.is_set():
            return
        if not is_main or call.thread != caller or call.seconds > call.limit + reaper.GRACE_SECONDS:
            has_given_up.set()
            threading.Thread(target=otherwise, args=[thread, call], daemon=True).start()
        elif call.began not in interrupted:
            interrupted.add(call.began)
            signal.pthread_kill(caller, reaper.INTERRUPT)

    with signals.handling(lambda _: watchdog.interrupt_if_overdue(step_timeout), [reaper.INTERRUPT]):
        yield on_hang
