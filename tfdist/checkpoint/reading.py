"""Reading V1 and V2 checkpoints."""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfdist.checkpoint import finding, writing
from tfdist.checkpoint.format import HEADER_KEY, VERSION, VERSION_KEY, Checkpoint
from tfdist.console import say
from tfdist.errors import UserError


class DamagedError(UserError):
    """A checkpoint's files are incomplete or corrupt."""


def load(path: str | os.PathLike[str]) -> Checkpoint:
    """Reads the checkpoint that a directory, a prefix or any of its files names."""
    return read_first(finding.find(path))


def read_first(prefixes: Sequence[Path]) -> Checkpoint:
    """Reads the first prefix. If it is damaged and numbered, says so and goes back through the other numbered ones."""
    numbered = [prefix for prefix in prefixes if finding.step_of(prefix) is not None]
    errors: list[DamagedError] = []
    for prefix in numbered or prefixes[:1]:
        try:
            checkpoint = read(prefix)
        except DamagedError as error:
            errors.append(error)
            continue
        for skipped in errors:
            say(f"Warning: {skipped}. Falling back to {prefix}.")
        return checkpoint
    raise errors[0]


def read(prefix: Path) -> Checkpoint:
    """Reads every variable of one checkpoint, which checks their checksums."""
    with contextlib.suppress(OSError):
        writing.finish_interrupted(prefix.parent)
    if not prefix.is_file() and not Path(f"{prefix}.index").is_file():
        raise DamagedError(f"the checkpoint {prefix} is incomplete: {prefix.name}.index is missing")
    if unreadable := [path for path in finding.files_of(prefix) if not os.access(path, os.R_OK)]:
        raise UserError(f"cannot read {unreadable[0]}: permission denied")
    try:
        with writing.plain_path(prefix.parent) as directory:
            reader = tf.train.load_checkpoint(str(directory / prefix.name))
            arrays = {name: np.asarray(reader.get_tensor(name)) for name in reader.get_variable_to_shape_map()}
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        has_data = prefix.is_file() or any(".data-" in path.name for path in finding.files_of(prefix))
        cause = str(getattr(error, "message", error)).split("\n")[0].split(". Perhaps")[0].split(": perhaps")[0]
        what = f"is truncated, corrupt or not a checkpoint ({cause})" if has_data else "has lost its .data file"
        raise DamagedError(f"the checkpoint {prefix} {what}") from None
    if not arrays:
        raise DamagedError(f"the checkpoint {prefix} holds no variables")
    version = int(arrays.pop(VERSION_KEY, 0))
    if version > VERSION:
        raise UserError(f"{prefix} is in format {version}, and this tfdist reads up to {VERSION}: upgrade tfdist")
    header = json.loads(arrays.pop(HEADER_KEY).item()) if version else {}
    return Checkpoint(prefix, arrays, **header)
