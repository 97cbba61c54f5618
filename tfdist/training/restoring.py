"""What a coordinator starts from: the run's own checkpoint, another run's weights, or fresh ones."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdist import limits
from tfdist.checkpoint import Checkpoint, finding, load, reading
from tfdist.cluster import spec
from tfdist.cluster.groups import Group
from tfdist.console import log, muted
from tfdist.envs.user_code import trust
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.settings import registry
from tfdist.settings.base import blaming_stored
from tfdist.settings.fields import shell_flags
from tfdist.training import saving
from tfdist.training.config import TrainingConfig
from tfdist.training.run_directory import RunDirectory, places
from tfdist.training.system import C, System


def preview(system_class: type[System[C]], config: C) -> C:
    """The settings that the run will have, as far as they are known before it has a folder and a cluster.

    Raises:
        UserError: They do not go together, or the default folder holds the run of another seed.
    """
    for name in registry.unused_by(config):
        log.warning(f"--{name} has no effect, since the script does not pass it to tfdist.train. tfdist.main would.")
    path = Path(places(system_class.name, config).checkpoints).expanduser()
    stored: Mapping[str, Any] = {}
    for prefix in reading.by_age(finding.in_directory(path)) if path.is_dir() else ():
        with contextlib.suppress(UserError), muted():  # `restore` says what is wrong with it.
            if (checkpoint := reading.read(prefix)).command == system_class.name:
                stored = checkpoint.settings
            break
    if stored and config.changes("seed", stored) and not config.names_its_folder:
        raise UserError(
            f"{path} holds the run of --seed={stored['seed']}. Give each seed a folder of its own, such as "
            f"{shell_flags({'run_dir': f'runs/{system_class.name}-seed{config.seed}'})}, or name that one as --run_dir "
            "to continue it."
        )
    config = config.inherit(stored, same_run=True)
    trust.require_all(config.as_dict())
    _require_room(config)
    return config


def restore(
    system_class: type[System[Any]], config: TrainingConfig, directory: RunDirectory, *, recovering: bool
) -> tuple[System[Any], Sequence[Group], Checkpoint, bool]:
    """The system, its groups, the values and counters that they start from, and whether those are the run's own."""
    path = directory.path
    own = saving.newest(directory, system_class.checkpoint_name, config.partition_strategy)
    if own and own.command not in (None, system_class.name):
        raise UserError(f"{path} is a run of {own.command}, not of {system_class.name}: choose another --run_dir")
    if own and own.command is None:
        own = own.replace(step=_global_step(own))
    found = own or _initial(system_class, config) or system_class.warm_start(config)
    if found:  # The run's own checkpoints have the new names already, when the same command line is run again.
        found = found.read_as(() if own and own.command else config.rename, config.ignore_unused)
    stored = found.settings if found and found.command == system_class.name else {}
    config = config.inherit(stored, same_run=own is not None)
    trust.require_all(config.as_dict())
    with blaming_stored(config.inherited_values()):
        config = system_class.configure(config, found)
        config.check_combination()
    _require_room(config)
    system = system_class(config)
    groups = system_class.groups(system.config)
    trust.remember(system.config.as_dict())
    weights, slots = initial_values(groups)
    if found is None:
        log.info(f"Starting from fresh weights in {path}.")
        return system, groups, Checkpoint(path, weights | slots), False

    start = fitted(system, weights, slots, found if own else _at_zero(found), resuming=own is not None)
    if config.init_from and not own:
        start = _at_zero(start).replace(arrays={name: start.arrays[name] for name in weights})
    stored_slots = slots.keys() & start.arrays.keys()
    if broken := [name for name, array in start.arrays.items() if not np.isfinite(array).all()]:
        raise UserError(f"the checkpoint {found.path} cannot be trained on: {broken[0]} is NaN or infinite")
    changes = _changes(system.config, own) if own and not recovering else {}
    if changes and system.last_step is not None and start.step >= system.last_step:
        _refuse_or_warn(config, path, changes)
        changes = {}
    log.info(f"Resuming from {found.path} at step {start.step:,}." if own else f"Starting from {found.path} in {path}.")
    if len(stored_slots) < len(slots):
        log.info(f"The optimiser starts afresh{' for some variables' if stored_slots else ''}.")
    if changes:
        log.info(f"Changed since: {_listed(changes)}.")
        if (rate := system.scheduled_rate(start.step, start.state)) is not None:
            log.info(f"The learning rate goes on from {rate:.3g}.")
    return system, groups, start.replace(arrays=slots | dict(start.arrays)), own is not None


def initial_values(groups: Sequence[Group]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The groups' fresh weights and their optimisers' state, by checkpoint name."""
    weights = {name: array for group in groups for name, array in group.weights.items()}
    return weights, {name: array for group in groups for name, array in group.optimizer_state().items()}


def fitted(system: System[Any], weights: Arrays, slots: Arrays, found: Checkpoint, *, resuming: bool) -> Checkpoint:
    """The checkpoint under the system's names: all of `weights`, and those of `slots` that it has."""
    config = system.config
    start = system.restore(found, resuming=resuming)
    rename = config.rename if weights.keys() - start.arrays.keys() else ()
    start = start.read_as(rename, config.ignore_unused or _chooses_its_arrays(type(system)))
    stored_slots = {name: array for name, array in slots.items() if name in start.arrays}
    return start.replace(arrays=start.take({**weights, **stored_slots}))


def _initial(system_class: type[System[Any]], config: TrainingConfig) -> Checkpoint | None:
    if not config.init_from:
        return None
    found = load(config.init_from, partition_strategy=config.partition_strategy)
    if found.command not in (None, system_class.name):
        raise UserError(f"--init_from: {found.path} is a checkpoint of {found.command}, not of {system_class.name}")
    return found


def _global_step(checkpoint: Checkpoint) -> int:
    """The step of a TF1 script: its `global_step` in any scope, or the unnamed counter that numbered the file."""
    scalars = {
        name: int(array.item())
        for name, array in sorted(checkpoint.arrays.items(), key=lambda item: len(item[0]))
        if array.size == 1 and array.dtype.kind in "iuf" and 0 <= array.item() < 2**63 and array.item() % 1 == 0
    }
    named = [step for name, step in scalars.items() if name.rpartition("/")[2] == "global_step"]
    return next(iter(named or [step for step in scalars.values() if step == finding.step_of(checkpoint.path)]), 0)


def _at_zero(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint.replace(step=0, env_steps=0, seconds=0.0, state={})


def _chooses_its_arrays(system_class: type[System[Any]]) -> bool:
    """Whether a user's system has a say in what is read or stored, and so may leave arrays over on purpose."""
    methods = (system_class.warm_start, system_class.restore, system_class.checkpoint_arrays)
    return any(not method.__module__.startswith("tfdist.") for method in methods)


def _require_room(config: TrainingConfig) -> None:
    if needs := config.memory_needs():
        cluster = spec.resolve(config)
        machines = len({worker.host for worker in cluster.workers}) if cluster else 1
        with blaming_stored(config.inherited_values()):
            for what, size in needs.items():
                limits.require_memory(what, size, machines)


def _changes(config: TrainingConfig, own: Checkpoint) -> dict[str, tuple[Any, Any]]:
    """The settings of the run that this launch changes, as name -> (new, old)."""
    flags = config.flags()
    pairs = config.differences(own.settings)
    return {name: pair for name, pair in pairs.items() if flags[name].is_kept and not flags[name].inert}


def _listed(changes: Mapping[str, tuple[Any, Any]]) -> str:
    return ", ".join(f"--{name} {old} -> {new}" for name, (new, old) in changes.items())


def _refuse_or_warn(config: TrainingConfig, path: Path, changes: Mapping[str, tuple[Any, Any]]) -> None:
    """A finished run must not pass for the one that these flags describe."""
    asked = {name: pair for name, pair in changes.items() if name in config.given}
    if not asked:
        return
    if "seed" in asked or not config.names_its_folder:
        raise UserError(
            f"{path} holds a finished run with other settings ({_listed(asked)}). Choose another --run_dir, or raise "
            "the budget to continue that one."
        )
    log.warning(f"the run is finished, so these change nothing: {_listed(asked)}.")
