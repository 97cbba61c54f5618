"""What a coordinator starts from: the run's own checkpoint, another run's weights, or fresh ones."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfdist import limits
from tfdist.checkpoint import Checkpoint, load, paths, reader
from tfdist.cluster.groups import Group
from tfdist.cluster.spec import Cluster
from tfdist.console import log
from tfdist.envs.user_code.imports import remember_trust, require_all_trusted
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.settings import Sources, registry
from tfdist.settings.fields import shell_flags
from tfdist.training import saving, session_envs
from tfdist.training.config import TrainingConfig
from tfdist.training.run_directory import RunDirectory, places
from tfdist.training.system import C, System


class Restored(NamedTuple):
    """A system that is ready to train.

    Attributes:
        start: The values and counters that the groups start from.
        resumed: Whether those are the run's own.
        sources: Where the system's settings came from, the checkpoint included.
    """

    system: System[Any]
    groups: Sequence[Group]
    start: Checkpoint
    resumed: bool
    sources: Sources[Any]


def stored_settings(command: str, config: TrainingConfig) -> Mapping[str, Any]:
    """The settings of the run that a launch would resume. They are empty for a new run."""
    path = Path(places(command, config).checkpoints).expanduser()
    for prefix in reader.by_age(paths.in_directory(path)):
        if header := reader.read_header(prefix):
            return header["settings"] if header["command"] == command else {}
    return {}


def preview(system_class: type[System[C]], sources: Sources[C], machines: int) -> C:
    """The settings that the run will have, as far as they are known before it has a folder and a cluster.

    Raises:
        UserError: They do not go together, or the default folder holds the run of another seed.
    """
    for name in registry.unused_by(sources):
        log.warning(f"--{name} has no effect, since the script does not pass it to tfdist.train. tfdist.main would.")
    command, config = system_class.name, sources.resolve()
    stored = stored_settings(command, config)
    if "seed" in sources.changes(stored) and not config.names_its_folder:
        raise UserError(
            f"{places(command, config).checkpoints} holds the run of --seed={stored['seed']}. Give each seed a folder "
            f"of its own, such as {shell_flags({'run_dir': f'runs/{command}-seed{config.seed}'})}, or name that one as "
            "--run_dir to continue it."
        )
    sources = sources.over(stored, same_run=True)
    require_all_trusted((config := sources.resolve()).as_dict())
    with sources.blaming_stored():
        _require_room(config.memory_needs(), machines)
    return config


def settle(
    system_class: type[System[C]], sources: Sources[C], checkpoint: Checkpoint | None, cluster: Cluster | None = None
) -> C:
    """The settings that a system is built with: resolved, derived and then configured. It says what was derived."""
    if cluster:  # Its size may come from a scheduler or a list of hosts, and a system's defaults may follow it.
        sources = sources.giving(num_workers=len(cluster.workers))
    resolved = sources.resolve()
    require_all_trusted(resolved.as_dict())
    with sources.blaming_stored():
        derived = system_class.derive(resolved, checkpoint, sources)
        if chosen := {name: new for name, (new, _) in derived.differences(resolved.as_dict()).items()}:
            log.info(f"Chosen to suit this run: {shell_flags(chosen)}")
        config = system_class.configure(derived, checkpoint)
        config.check_combination()
    return config


def restore(
    system_class: type[System[Any]],
    sources: Sources[Any],
    directory: RunDirectory,
    cluster: Cluster | None,
    *,
    recovering: bool,
) -> Restored:
    """Builds the system, and finds what it starts from. A coordinator that replaces a lost one is `recovering`."""
    path, config = directory.path, sources.resolve()
    own = saving.newest(directory, system_class.checkpoint_name, config.partition_strategy)
    if own and own.command not in (None, system_class.name):
        raise UserError(f"{path} is a run of {own.command}, not of {system_class.name}: choose another --run_dir")
    if own and own.command is None:
        own = own.replace(step=_global_step(own))
    found = own or _initial(system_class, sources) or system_class.warm_start(config)
    if found:
        # --rename was for the checkpoint that the run began from. Those that it wrote itself have the new names.
        found = found.read_as(() if own and own.command else config.rename, config.ignore_unused)
        found.require_state(system_class.state_types)
    if own:
        session_envs.require_usable(own.state, config.trust_code)
    stored = found.settings if found and found.command == system_class.name else {}
    sources = system_class.with_preset(sources.over(stored, same_run=own is not None), found)
    config = settle(system_class, sources, found, cluster)
    with sources.blaming_stored():
        _require_room(config.memory_needs(), cluster.machines if cluster else 1)
        _require_room(system_class.undivided_memory(config), machines=1)
    system = system_class(config)
    groups = system_class.groups(system.config)
    remember_trust(system.config.as_dict())
    weights, slots = initial_values(groups)
    if found is None:
        log.info(f"Starting from fresh weights in {path}.")
        weights.update(system.measured_weights())
        return Restored(system, groups, Checkpoint(path, weights | slots), False, sources)

    start = fitted(system, weights, slots, found if own else _at_zero(found), resuming=own is not None)
    if config.init_from and not own:
        start = _at_zero(start).replace(arrays={name: start.arrays[name] for name in weights})
    stored_slots = slots.keys() & start.arrays.keys()
    if broken := [name for name, array in start.arrays.items() if not np.isfinite(array).all()]:
        raise UserError(f"the checkpoint {found.path} cannot be trained on: {broken[0]} is NaN or infinite")
    changes = _changes(system.config, own) if own and not recovering else {}
    if changes and system.last_step is not None and start.step >= system.last_step:
        _refuse_or_warn(config, path, {name: changes[name] for name in sources.changes(stored) if name in changes})
        changes = {}
    log.info(f"Resuming from {found.path} at step {start.step:,}." if own else f"Starting from {found.path} in {path}.")
    if attributes := start.state.get(session_envs.KEY):
        log.info(f"The training environments keep what hooks have set: {', '.join(attributes)}.")
    if len(stored_slots) < len(slots):
        log.info(f"The optimiser starts afresh{' for some variables' if stored_slots else ''}.")
    if changes:
        log.info(f"Changed since: {_listed(changes)}.")
        if (rate := system.scheduled_rate(start.step, start.state)) is not None:
            log.info(f"The learning rate goes on from {rate:.3g}.")
    return Restored(system, groups, start.replace(arrays=slots | dict(start.arrays)), own is not None, sources)


def initial_values(groups: Sequence[Group]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The groups' fresh weights and their optimisers' state, by checkpoint name."""
    weights = {name: array for group in groups for name, array in group.weights.items()}
    return weights, {name: array for group in groups for name, array in group.optimizer_state().items()}


def fitted(system: System[Any], weights: Arrays, slots: Arrays, found: Checkpoint, *, resuming: bool) -> Checkpoint:
    """The checkpoint under the system's names: all of `weights`, and those of `slots` that it has."""
    config = system.config
    start = system.restore(found, resuming=resuming)
    rename = config.rename if weights.keys() - start.arrays.keys() else ()
    start = start.read_as(rename, config.ignore_unused).spelt_as(weights, slots)
    stored_slots = {name: array for name, array in slots.items() if name in start.arrays}
    return start.replace(arrays=start.take({**weights, **stored_slots}))


def _initial(system_class: type[System[Any]], sources: Sources[Any]) -> Checkpoint | None:
    config = sources.resolve()
    if not (path := config.init_from):
        return None
    found = system_class.imported(path, sources) or load(path, partition_strategy=config.partition_strategy)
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
    return next(iter(named or [step for step in scalars.values() if step == paths.step_of(checkpoint.path)]), 0)


def _at_zero(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint.replace(step=0, env_steps=0, seconds=0.0, state={})


def _require_room(needs: Mapping[str, int], machines: int) -> None:
    for what, size in needs.items():
        limits.require_memory(what, size, machines)


def _changes(config: TrainingConfig, own: Checkpoint) -> dict[str, tuple[Any, Any]]:
    """The settings of the run that this launch changes, as name -> (new, old)."""
    flags = config.flags()
    pairs = config.differences(own.settings)
    return {name: pair for name, pair in pairs.items() if flags[name].is_kept and not flags[name].inert}


def _listed(changes: Mapping[str, tuple[Any, Any]]) -> str:
    return ", ".join(f"--{name} {old} -> {new}" for name, (new, old) in changes.items())


def _refuse_or_warn(config: TrainingConfig, path: Path, asked: Mapping[str, tuple[Any, Any]]) -> None:
    """A finished run trains no more, and its results must not be taken for those of the changed flags."""
    if not asked:
        return
    if "seed" in asked or not config.names_its_folder:
        raise UserError(
            f"{path} holds a finished run with other settings ({_listed(asked)}). Choose another --run_dir, or raise "
            "the budget to continue that one."
        )
    log.warning(f"the run is finished, so these change nothing: {_listed(asked)}.")
