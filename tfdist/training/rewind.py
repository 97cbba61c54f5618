"""Cutting a run's curves back to the step that it resumes from. The work after that step is done again."""

import contextlib
import json
import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import tensorflow as tf
from google.protobuf.message import DecodeError

_LINE_START = b'{"step": '
_HEAD, _TAIL = 12, 4  # The bytes of a TFRecord around its data: the length with its checksum, and the data's checksum.


def rewind_metrics(path: Path, last_step: int) -> int:
    """Drops the run's lines past `last_step`, reading from the end. Returns the step of the last one left, or -1."""
    if not path.exists() or not path.stat().st_size:
        return -1
    with path.open("r+b") as file:
        left, foreign = -1, []
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            end = len(text)
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                line = text[start:end]
                if (step := _step_of(line)) is not None and step <= last_step:
                    left = step
                    break
                # A kill leaves half a line, and a power cut zeros.
                if step is None and not _LINE_START.startswith(line.strip(b"\0")[: len(_LINE_START)]):
                    foreign.append(line.removesuffix(b"\n") + b"\n")
                end = start
            lacks_newline = end > 0 and text[end - 1 : end] != b"\n"
        _replace_tail(file, end, (b"\n" if lacks_newline else b"") + b"".join(reversed(foreign)))
    return left


def _step_of(line: bytes) -> int | None:
    """The step of a line that tfdist wrote."""
    with contextlib.suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
        values = json.loads(line)
        return int(values["step"]) if "env_steps" in values else None
    return None


def rewind_events(path: Path, offset: int, last_step: int) -> int:
    """Drops the points past `last_step` that lie after byte `offset` of an event file.

    TensorBoard's Python reader hides them when it meets `SessionLog.START`, but its default loader does not. A series,
    whose x axis is not the step, stays.

    Returns:
        The last step that counts in earlier files, which this one's launch may have resumed from.
    """
    earlier_step, cut, survivors = last_step, None, []
    next_in_series = None
    with path.open("r+b") as file:
        for position, record, event in _records(file, offset):
            if event.session_log.status == tf.compat.v1.SessionLog.START:
                earlier_step = min(earlier_step, event.step - 1)
            tag = event.summary.value[0].tag if event.summary.value else None
            in_series = (tag, event.step) == next_in_series
            next_in_series = (tag, event.step + 1) if in_series or event.step == 0 else None
            if tag is not None and event.step > last_step and not in_series:
                cut = position if cut is None else cut
            elif cut is not None:
                survivors.append(record)
        if cut is not None:
            _replace_tail(file, cut, b"".join(survivors))
    return earlier_step


def _records(file: IO[bytes], position: int) -> Iterator[tuple[int, bytes, Any]]:
    """Each whole record's position, bytes and event. TensorFlow's reader cannot start in the middle of a file."""
    size = os.fstat(file.fileno()).st_size
    file.seek(position)
    while len(head := file.read(_HEAD)) == _HEAD:
        (length,) = struct.unpack_from("<Q", head)
        if position + _HEAD + length + _TAIL > size:
            return
        record = head + file.read(length + _TAIL)
        try:
            yield position, record, tf.compat.v1.Event.FromString(record[_HEAD:-_TAIL])
        except DecodeError:
            return
        position += len(record)


def _replace_tail(file: IO[bytes], position: int, tail: bytes) -> None:
    file.seek(position)
    if file.read(len(tail) + 1) != tail:
        file.seek(position)
        file.write(tail)
        file.truncate()
