"""Lines for the user: results go to standard output, and all else through the logger "tfdist" to standard error."""

import contextlib
import contextvars
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

_on_closed: list[Callable[[], None]] = []
_is_muted = contextvars.ContextVar("_is_muted", default=False)


class _PlainHandler(logging.Handler):
    """Writes a message as it is, with no time or place before it."""

    def emit(self, record: logging.LogRecord) -> None:
        _write(("Warning: " if record.levelno == logging.WARNING else "") + self.format(record), sys.stderr)


log = logging.getLogger("tfdist")
log.setLevel(log.level or logging.INFO)
log.addHandler(_PlainHandler())
log.addFilter(lambda record: not _is_muted.get())
log.propagate = False


def shows_progress() -> bool:
    """Whether to draw progress bars, which go with the messages of level INFO."""
    return log.isEnabledFor(logging.INFO) and not _is_muted.get()


def show(message: str) -> None:
    """Writes a result."""
    _write(message, sys.stdout)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Inside the block, this thread's progress and warnings are dropped."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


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
