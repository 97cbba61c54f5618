"""Writes checkpoints and small files, so that a kill or a full disk leaves the previous version whole."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfdist.checkpoint.format import HEADER_KEY, VERSION, VERSION_KEY, Checkpoint
from tfdist.checkpoint.paths import STATE_FILE, in_directory
from tfdist.errors import TfdistError

_STAGING = ".saving"
DATA, INDEX = ".data-00000-of-00001", ".index"


def write(checkpoint: Checkpoint) -> None:
    """Writes a V2 bundle at `checkpoint.path`.

    Both files are completed in a staging folder, then moved: the data, and last the index, by which a checkpoint is
    found. A kill between the two moves would pair new data with the old index of the same name, so every reader first
    calls `finish_interrupted`.
    """
    prefix = checkpoint.path
    header = json.dumps(checkpoint.header(), default=lambda value: np.asarray(value).tolist())
    arrays = {**checkpoint.arrays, VERSION_KEY: np.int32(VERSION), HEADER_KEY: header}
    staging = prefix.parent / _STAGING
    try:
        finish_interrupted(prefix.parent)
        shutil.rmtree(staging, ignore_errors=True)
        (staging / "partial").mkdir(parents=True)
        with tf.device("CPU:0"), plain_path(staging / "partial") as partial:
            tensors = [tf.constant(array) for array in arrays.values()]
            tf.raw_ops.SaveV2(
                prefix=str(partial / prefix.name),
                tensor_names=list(arrays),
                shape_and_slices=[""] * len(arrays),
                tensors=tensors,
            )
        for suffix in (DATA, INDEX):
            _sync(staging / "partial" / f"{prefix.name}{suffix}")
        whole = (staging / "partial").rename(staging / "whole")
        (whole / f"{prefix.name}{DATA}").replace(f"{prefix}{DATA}")
        finish_interrupted(prefix.parent)
        _sync(prefix.parent)
    except (OSError, tf.errors.OpError) as error:
        shutil.rmtree(staging / "partial", ignore_errors=True)
        raise disk_error(prefix, error) from None
    shutil.rmtree(staging, ignore_errors=True)


def finish_interrupted(directory: Path) -> None:
    """Moves into place the index of a checkpoint whose data has been moved already."""
    for index in (directory / _STAGING / "whole").glob(f"*{INDEX}"):
        if not index.with_suffix(DATA).exists():
            with contextlib.suppress(FileNotFoundError):  # Another process has just moved it.
                index.replace(directory / index.name)


def write_state_file(directory: Path, names: Sequence[str]) -> None:
    """Makes the last of `names` the newest in TF1's `checkpoint` file. Other entries stay while they name a checkpoint.

    The new paths are relative, so that the folder can move. A file of that name that is no state file is left alone.
    """
    path = directory / STATE_FILE
    try:
        text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
    except (OSError, UnicodeError):
        return
    listed = re.findall(r'^[ \t]*(?:all_)?model_checkpoint_paths?:\s*"(.*)"', text, re.MULTILINE)
    if text.strip() and not listed:
        return
    present = {prefix.name for prefix in in_directory(directory)}
    others = [entry for entry in reversed(listed) if entry not in names and (entry in present or "/" in entry)]
    entries = [*reversed(dict.fromkeys(others)), *names]
    lines = [f'model_checkpoint_path: "{names[-1]}"', *(f'all_model_checkpoint_paths: "{name}"' for name in entries)]
    write_text(path, "\n".join(lines) + "\n")


def write_text(path: Path, text: str) -> None:
    """Replaces a small file in one step."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which then takes the place of `path` in one step."""
    temporary = path.with_name(f".{path.name}.new")
    try:
        yield temporary
        _sync(temporary)
        temporary.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise disk_error(path, error) from None


def disk_error(path: Path, error: Exception) -> TfdistError:
    """The error for a file that could not be written."""
    cause = getattr(error, "strerror", None) or str(getattr(error, "message", error)).split("; ")[-1].split(" [Op:")[0]
    return TfdistError(f"cannot write {path}: {cause}. What was saved before is whole; run again to resume from it.")


@contextlib.contextmanager
def plain_path(directory: Path) -> Iterator[Path]:
    """A path to `directory` without wildcard characters, which TensorFlow's checkpoint code would expand."""
    if not re.search(r"[*?\[\\]", str(directory)):
        yield directory
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "checkpoints")).symlink_to(directory.resolve())
        yield link


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
