"""What a coordinator starts from: the run's own checkpoint, another run's weights, or fresh ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfdist.checkpoint import Checkpoint
from tfdist.cluster.groups import Group
from tfdist.console import say
from tfdist.errors import UserError
from tfdist.training import saving
from tfdist.training.config import TrainingConfig
from tfdist.training.run_directory import RunDirectory
from tfdist.training.system import System


def restore(
    system_class: type[System[Any]], config: TrainingConfig, directory: RunDirectory, *, recovering: bool
) -> tuple[System[Any], Sequence[Group], Checkpoint, bool]:
    """The system, its groups, the values and counters that they start from, and whether those are the run's own."""
    path = directory.path
    own = saving.newest(directory, system_class.checkpoint_name)
    if own and own.command not in (None, system_class.name):
        raise UserError(f"{path} is a run of {own.command}, not of {system_class.name}: choose another --run_dir")
    found = own or system_class.warm_start(config)
    if found and found.command == system_class.name:
        config = config.inherit(found.settings)
    system = system_class(system_class.configure(config, found))
    groups = system_class.groups(system.config)
    weights = {name: array for group in groups for name, array in group.weights.items()}
    slots = {name: array for group in groups for name, array in group.optimizer_state().items()}
    if found is None:
        say(f"Starting from fresh weights in {path}.")
        return system, groups, Checkpoint(path, weights | slots), False

    start = system.restore(own or found.replace(step=0, env_steps=0, seconds=0.0, state={}), resuming=own is not None)
    stored_slots = {name: array for name, array in slots.items() if name in start.arrays}
    arrays = slots | start.take(weights | stored_slots)
    if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise UserError(f"the checkpoint {found.path} cannot be trained on: {broken[0]} is NaN or infinite")
    say(f"Resuming from {found.path} at step {start.step:,}." if own else f"Starting from {found.path} in {path}.")
    if len(stored_slots) < len(slots):
        say(f"The optimiser starts afresh{' for some variables' if stored_slots else ''}.")
    changes = system.config.differences(own.settings) if own and not recovering else {}
    if changes:
        say("Changed since: " + ", ".join(f"--{name} {old} -> {new}" for name, (new, old) in changes.items()) + ".")
    return system, groups, start.replace(arrays=arrays), own is not None
