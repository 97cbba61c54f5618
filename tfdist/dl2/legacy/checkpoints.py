"""What a checkpoint of the original does not say, and its shapes and name tell."""

import itertools
import re
from typing import TypeVar

import numpy as np

from tfdist.checkpoint import Checkpoint
from tfdist.dl2.config import PolicySettings
from tfdist.dl2.methods import network_of
from tfdist.dl2.network import trained_shapes
from tfdist.nn.layout import Arrays
from tfdist.nn.optimizers import Adam
from tfdist.settings import Sources

AnySettings = TypeVar("AnySettings", bound=PolicySettings)


def fitted(settings: AnySettings, arrays: Arrays, scope: str, sources: Sources[AnySettings]) -> AnySettings:
    """`settings`, with whatever the user left open chosen to fit a checkpoint of the original. Defaults come first."""
    found = trained_shapes(arrays, scope)
    if len(found.get(f"{scope}/dense_net_1/W", ())) != 2:
        return settings
    inputs, units = found[f"{scope}/dense_net_1/W"]
    names = [name.split("/")[1] for name in found if name.endswith("/W")]
    branch_names = set(names) & set(settings.inputs_gate)
    visible = sources.fill(
        settings,
        num_neurons_per_fcn=units,
        num_fcn_layers=sum(name.startswith("dense_net_") for name in names),
        batch_normalization=f"{scope}/dense_net_1_bn/beta" in found,
        job_central_representation="job_0" in names,
        attribute_central_representation=bool(branch_names),
        nn_shortcut_conn="FullyConnected" in names,
        inputs_gate=tuple(name for name in settings.inputs_gate if name in branch_names) or settings.inputs_gate,
    )
    for binary, ps_worker, bundle, skip in itertools.product(
        (False, True), (True, False), (True, False), (True, False)
    ):
        guess = sources.fill(visible, type_binary=binary, ps_worker=ps_worker, bundle_action=bundle, skip_ts=skip)
        rows = len(branch_names) or guess.state_shape[0]
        guess = sources.fill(guess, sched_window_size=max(inputs // rows, 1))
        if network_of(guess, scope).shapes.items() <= found.items():
            return guess
    return visible


def step_in_name(checkpoint: Checkpoint) -> int | None:
    """The step of a checkpoint that the original named."""
    match = re.search(r"_(\d+)\.ckpt$", checkpoint.path.name)
    return int(match[1]) if match else None


def variables_of(checkpoint: Checkpoint, scope: str) -> dict[str, np.ndarray]:
    """One network's variables. The original kept Adam's moments but not its count of steps; the name tells that."""
    arrays = {name: array for name, array in checkpoint.arrays.items() if name.startswith(f"{scope}/")}
    if checkpoint.command:
        return arrays
    if (step := step_in_name(checkpoint)) is None:
        return {name: array for name, array in arrays.items() if not name.endswith(("/Adam", "/Adam_1"))}
    return arrays | {f"{scope}/{name}": np.array(beta**step, np.float32) for name, beta in Adam().powers.items()}
