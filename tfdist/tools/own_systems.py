"""`evaluate` and `export` for a user's system. Its script offers them, since only that has the system's code."""

import contextlib
from collections.abc import Sequence
from typing import Any

from tfdist.checkpoint import Checkpoint, load
from tfdist.envs.user_code import trust
from tfdist.envs.video import VideoWriter
from tfdist.errors import UserError
from tfdist.rl.model import Serving
from tfdist.settings import arguments
from tfdist.settings.reading import ReadingSettings
from tfdist.tools import commands, exporting
from tfdist.tools.config import OwnEvaluation
from tfdist.training import restoring
from tfdist.training.system import System

SystemClass = type[System[Any]]


def evaluate(config: OwnEvaluation, path: str, model_flags: Sequence[str], system: SystemClass) -> None:
    """Prints what `System.evaluate` makes of a checkpoint."""
    checkpoint = _load(system, config, path, model_flags, "evaluate")
    with VideoWriter(config.video) if config.video else contextlib.nullcontext() as video:
        episodes = config.episodes or checkpoint.settings["eval_episodes"]
        result = system.evaluate(checkpoint, episodes, video.add if video else None)
    commands.print_facts(result, config.json)


def export(config: ReadingSettings, path: str, directory: str, model_flags: Sequence[str], system: SystemClass) -> None:
    """Writes `System.serving` of a checkpoint as a SavedModel."""
    target = exporting.empty_folder(directory)
    checkpoint = _load(system, config, path, model_flags, "serving")
    function, inputs = system.serving(checkpoint)
    exporting.write(Serving(function, inputs, checkpoint.arrays), None, target)


def _load(system: SystemClass, reading: ReadingSettings, path: str, flags: Sequence[str], method: str) -> Checkpoint:
    """The weights as the system would train on from them, and its settings with the given flags over the stored."""
    if getattr(system, method).__func__ is getattr(System, method).__func__:
        raise UserError(f"{system.__name__} does not define `{method}`")
    config = system.config_class.of(**arguments.parse_values(system.config_class, flags, system.name))
    found = load(
        path, rename=reading.rename, ignore_unused=reading.ignore_unused, partition_strategy=config.partition_strategy
    )
    if found.command not in (None, system.name):
        raise UserError(f"{found.path} is a checkpoint of {found.command}, not of {system.name}")
    config = config.replace(trust_code=reading.trust_code).inherit(found.settings, same_run=True)
    trust.require_all(config.as_dict())
    config = system.configure(config, found)
    weights, slots = restoring.initial_values(system.groups(config))
    restored = restoring.fitted(system(config), weights, slots, found, resuming=found.command is not None)
    return restored.replace(arrays={name: restored.arrays[name] for name in weights}, settings=config.as_dict())
