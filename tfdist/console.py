"""Lines for the user: results on standard output, everything else on standard error."""

import sys
from typing import TextIO


def say(message: str) -> None:
    """Writes progress or a warning."""
    _write(message, sys.stderr)


def show(message: str) -> None:
    """Writes a result."""
    _write(message, sys.stdout)


def _write(message: str, stream: TextIO) -> None:
    if "tqdm" in sys.modules:  # Only then can a progress bar be in the way.
        sys.modules["tqdm"].tqdm.write(f"{message}\n", file=stream, end="")
    else:
        stream.write(f"{message}\n")
    stream.flush()
