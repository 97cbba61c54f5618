"""The signals that stop a run, handled so that neither an environment nor its helper processes notice."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

LEAVE = signal.SIGVTALRM  # A supervisor asks its child to leave with this, which no terminal or scheduler sends.
_ALWAYS = (signal.SIGINT, signal.SIGTERM)
# These stop a run only where they would otherwise kill it: nohup ignores SIGHUP, and a program may use the other two.
_IF_FATAL = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
STOP = (*_ALWAYS, *_IF_FATAL)

_ours: dict[signal.Signals, Any] = {}
_displaced: dict[signal.Signals, Any] = {}
_forking = threading.local()


@contextlib.contextmanager
def handling(handler: Callable[[int], None], numbers: Sequence[signal.Signals]) -> Iterator[None]:
    """Calls `handler` for these signals inside the block. Off the main thread, where Python cannot, it does nothing."""
    taken = [number for number in numbers if number not in _IF_FATAL or signal.getsignal(number) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        taken = []
    for number in taken:
        _ours[number] = lambda received, _: handler(received)
        _displaced[number] = signal.signal(number, _ours[number])
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number in _ours.keys() & taken:  # A forked helper has given them back already.
            del _ours[number]
            signal.signal(number, _displaced.pop(number) or signal.SIG_DFL)


def reclaim() -> None:
    """Takes Ctrl-C and SIGTERM back from an environment that has set its own handlers, so that they still save."""
    if threading.current_thread() is threading.main_thread():
        for number in _ours.keys() & _ALWAYS:
            if signal.getsignal(number) is not _ours[number]:
                signal.signal(number, _ours[number])


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """A process that starts inside the block gets no stop or leave signal until it enters `handling`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP, LEAVE])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _before_fork() -> None:
    # Our signals stay blocked during the fork, since Python drops one that it catches in a child that is starting.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ours)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_forked_child() -> None:
    """Gives a fork the earlier handlers. With ours, an environment's helper would survive its `terminate()`."""
    for number, handler in _displaced.items():
        if signal.getsignal(number) is _ours[number]:
            signal.signal(number, handler or signal.SIG_DFL)
    _ours.clear()
    _displaced.clear()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child)
