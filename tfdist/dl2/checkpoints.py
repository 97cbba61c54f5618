"""Finding DL2's networks in checkpoints, tfdist's or the original's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfdist.checkpoint import Checkpoint
from tfdist.console import log
from tfdist.dl2.config import POLICY, VALUE, DL2Config, TraceComparisonConfig
from tfdist.dl2.legacy.checkpoints import AnySettings, fitted
from tfdist.dl2.methods import network_of
from tfdist.dl2.simulator.settings import MAX_WINDOW
from tfdist.dl2.simulator.traces import Trace
from tfdist.errors import UserError
from tfdist.jobs.validation import BEST, read_best
from tfdist.settings import ReadingSettings, Sources

COMMAND = "dl2"


def holds(checkpoint: Checkpoint, scope: str) -> bool:
    """Whether the checkpoint has DL2's policy or critic."""
    return f"{scope}/dense_net_1/W" in checkpoint.arrays


def using(checkpoint: Checkpoint, scopes: Sequence[str]) -> Checkpoint:
    """Marks as spare the network that is not among `scopes`, and the batch statistics, which DL2 never trains."""
    others = [f"{scope}/" for scope in (POLICY, VALUE) if scope not in scopes]
    return checkpoint.replace(spare="|".join([*others, ".*/moving_(mean|variance)$"]))


def refuse_general(checkpoint: Checkpoint) -> None:
    """Raises `UserError` for a policy of the general cluster, which the same command trains."""
    if checkpoint.settings.get("general_cluster"):
        raise UserError(f"{checkpoint.path} is for the general cluster. Add --workload=FILE, or --workload=generated.")


def load_network(path: str, scope: str, settings: ReadingSettings) -> Checkpoint:
    """The checkpoint that `path` means for the policy or the critic. A run's folder means its best."""
    checkpoint = read_best(path, settings, avoid="value_" if scope == POLICY else "policy_")
    refuse_general(checkpoint)
    if not holds(checkpoint, scope):
        what = "policy" if scope == POLICY else "critic"
        hint = checkpoint.rename_hint({f"{scope}/dense_net_1/W": (None, None)})
        raise UserError(f"{checkpoint.path} holds no DL2 {what}: it has no variable {scope}/dense_net_1/W.{hint}")
    return using(checkpoint, [scope])


def adopt(settings: AnySettings, checkpoint: Checkpoint, sources: Sources[AnySettings]) -> AnySettings:
    """Resolved settings, with the checkpoint's window, inputs and network wherever the user left them open."""
    if checkpoint.command != COMMAND:
        return fitted(settings, checkpoint.arrays, POLICY if holds(checkpoint, POLICY) else VALUE, sources)
    return settings.replace(**sources.over(policy_settings(checkpoint)).stored)


def policy_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The stored settings, for a use of the weights outside their run. A bidding network fits any window."""
    settings = dict(checkpoint.settings)
    if settings.get("bidding"):
        del settings["sched_window_size"]
    return settings


def widest_window(traces: Sequence[Trace]) -> int:
    """A bidding network fits any window, and with this one it sees every job."""
    return min(max(map(len, traces)), MAX_WINDOW)


def load_policy(
    path: str, settings: TraceComparisonConfig, traces: Sequence[Trace], sources: Sources[TraceComparisonConfig]
) -> tuple[TraceComparisonConfig, dict[str, np.ndarray]]:
    """A policy's weights, and the settings under which it plays `traces`."""
    checkpoint = load_network(path, POLICY, settings)
    settings = adopt(settings, checkpoint, sources)
    if settings.bidding:
        settings = sources.fill(settings, sched_window_size=widest_window(traces))
    weights = network_of(settings).take(checkpoint)
    checkpoint.require_all_used(weights)
    log.info(f"Loaded {checkpoint.path}.")
    if checkpoint.command == COMMAND:
        trained = DL2Config.from_dict(checkpoint.settings)
        if (trained.measurements, trained.real_speed_trace) != (settings.measurements, settings.real_speed_trace):
            which = f"--speed_file={trained.speed_file}" if trained.measurements else "another speed model"
            log.warning(f"this policy was trained with {which}, which these flags do not use.")
        if checkpoint.path.name == BEST and settings.trace is None and settings.seed == trained.validation_seed:
            log.warning(f"this checkpoint was chosen on the traces of seed {settings.seed}. Use another --seed.")
    return settings, weights
