"""What `tfdist inspect` can say of a file, also of one that no command can load."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from tfdist.checkpoint import Checkpoint, finding, reading
from tfdist.checkpoint.format import HEADER_KEY, UnusedWeightsError
from tfdist.errors import UserError
from tfdist.rl.model import Model
from tfdist.tools import loading
from tfdist.tools.config import Inspection

SettingsOf = Callable[[type[Model[Any]]], dict[str, Any]]


def facts(path: str, config: Inspection, settings_of: SettingsOf) -> dict[str, Any]:
    """The facts by name. `settings_of` gives the user's flags for a kind of model."""
    place = Path(path).expanduser()
    if place.is_file() and _is_event_file(place):
        return _event_facts(place, [place])
    try:
        prefixes = finding.find(path)
    except UserError:
        if place.is_dir() and (files := sorted(filter(_is_event_file, place.glob("*tfevents*")))):
            return _event_facts(place, files)
        raise
    try:
        checkpoint, damage = reading.read_first(prefixes), None
    except UserError as error:
        if isinstance(error, reading.HeaderError) or (outline := reading.read_outline(prefixes[0])) is None:
            raise
        checkpoint, damage = outline, str(error)
    return _checkpoint_facts(checkpoint.read_as(config.rename, config.ignore_unused), damage, config, settings_of)


def _checkpoint_facts(
    checkpoint: Checkpoint, damage: str | None, config: Inspection, settings_of: SettingsOf
) -> dict[str, Any]:
    writer = "tfdist" if damage and HEADER_KEY in checkpoint.arrays else "TensorFlow 1"
    found: dict[str, Any] = {
        "checkpoint": str(checkpoint.path),
        "format": "V1" if checkpoint.path.is_file() else "V2",
        "written_by": f"tfdist {checkpoint.command}" if checkpoint.command else writer,
    }
    found |= _network_facts(checkpoint, settings_of)
    if damage:
        found.pop("step", None)  # Only names and shapes were read.
        found["damage"] = damage
    if checkpoint.command:
        found |= {"step": checkpoint.step, "env_steps": checkpoint.env_steps, "seconds": checkpoint.seconds}
    shapes = {name: list(array.shape) for name, array in sorted(checkpoint.arrays.items())}
    found["variables"] = shapes if config.variables or damage or "system" not in found else len(shapes)
    if config.json and checkpoint.command:
        found["settings"] = checkpoint.settings
    return found


def _network_facts(checkpoint: Checkpoint, settings_of: SettingsOf) -> dict[str, Any]:
    """The system and its description; or else the system that it `nearly` is, and the `problem`."""
    if (model_class := loading.model_class(checkpoint)) is None:
        if nearest := loading.nearest_by_renaming(checkpoint):
            return {"nearly": nearest[0].system, "problem": f"its names differ; it loads with {nearest[1]}"}
        return {}
    settings = settings_of(model_class)
    try:
        return {"system": model_class.system, **loading.outline(model_class, checkpoint, settings)}
    except loading.MISFITS as error:
        # tfdist writes no checkpoint that misfits its own settings, but a user may have added weights to one.
        if checkpoint.command and not settings and not isinstance(error, UnusedWeightsError):
            raise UserError(str(error)) from None
        return {"nearly": model_class.system, "problem": str(error)}


def _is_event_file(path: Path) -> bool:
    with contextlib.suppress(tf.errors.OpError, StopIteration, DecodeError):
        return next(tf.compat.v1.train.summary_iterator(str(path))).wall_time > 0
    return False


def _event_facts(place: Path, files: list[Path]) -> dict[str, Any]:
    steps: dict[str, list[int]] = {}
    for path in files:
        with contextlib.suppress(tf.errors.DataLossError):  # A killed writer leaves half a record.
            for event in tf.compat.v1.train.summary_iterator(str(path)):
                for value in event.summary.value:
                    steps.setdefault(value.tag, []).append(event.step)
    tags = {tag: {"points": len(x), "first_step": min(x), "last_step": max(x)} for tag, x in sorted(steps.items())}
    note = "These are curves, not weights: tensorboard --logdir shows them."
    return {"events": str(place), "format": "TensorBoard events", "note": note, "tags": tags}
