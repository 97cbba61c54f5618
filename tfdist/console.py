"""Lines for the user: results on standard output, everything else on standard error."""

import contextlib
import contextvars
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

_on_closed: list[Callable[[], None]] = []
is_muted = contextvars.ContextVar("is_muted", default=False)


def say(message: str) -> None:
    """Writes progress or a warning."""
    if not is_muted.get():
        _write(message, sys.stderr)


def show(message: str) -> None:
    """Writes a result."""
    _write(message, sys.stdout)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Inside the block, this thread's progress and warnings are dropped."""
    token = is_muted.set(True)
    try:
        yield
    finally:
        is_muted.reset(token)


@contextlib.contextmanager
def surviving_closed_output(on_closed: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Inside the block, a line that cannot be written is dropped. A closed pipe, as after `| head`, is reported."""
    _on_closed.append(on_closed)
    try:
        yield
    finally:
        _on_closed.pop()


def _write(message: str, stream: TextIO) -> None:
    try:
        if "tqdm" in sys.modules:  # Only then can a progress bar be in the way.
            sys.modules["tqdm"].tqdm.write(f"{message}\n", file=stream, end="")
        else:
            stream.write(f"{message}\n")
        stream.flush()
    except OSError as error:
        if not _on_closed:
            raise
        if isinstance(error, BrokenPipeError):
            _on_closed[-1]()
        # What is still buffered, and a hook's own `print`, would fail in the same way.
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())
