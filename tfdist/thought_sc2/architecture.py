"""Thought-SC2's layers under their checkpoint names: which exist, how they start, and what a checkpoint implies."""

import dataclasses
import math
from typing import TypeVar

import numpy as np

from tfdist.checkpoint import Checkpoint
from tfdist.errors import UserError
from tfdist.nn import initializers
from tfdist.thought_sc2 import tower
from tfdist.thought_sc2.config import AgentConfig

C = TypeVar("C", bound=AgentConfig)

POLICY = "MiniPolicyNN/policy"
OLD_POLICY = "MiniPolicyNN/old_policy"
CONTROLLER = f"{POLICY}/policy_net/controller"
VALUE_NET = f"{POLICY}/value_net"
RESNET = f"{CONTROLLER}/Resnet"
OBSERVATIONS, HIDDEN, ACTIONS = 20, 64, 10
_BATCH_NORM = {"beta": 0.0, "gamma": 1.0, "moving_mean": 0.0, "moving_variance": 1.0}


@dataclasses.dataclass(frozen=True)
class Dense:
    """One dense layer."""

    name: str
    inputs: int
    outputs: int
    batch_norm: bool = False


def dense_layers(config: AgentConfig) -> list[Dense]:
    """The dense layers that these settings build."""
    norm, add_bn = config.use_bn, config.network == "add_bn"
    layers = [
        Dense(f"{CONTROLLER}/DenseLayer1", OBSERVATIONS, HIDDEN, norm),
        Dense(f"{CONTROLLER}/DenseLayer2", HIDDEN, HIDDEN, norm and (add_bn or not config.use_sep_net)),
    ]
    if config.ob_space_add:
        layers.append(Dense(f"{CONTROLLER}/DenseLayer3", config.ob_space_add, HIDDEN, norm and add_bn))
    layers.append(Dense(f"{CONTROLLER}/output", HIDDEN, ACTIONS))
    if config.act_space_add:
        layers.append(Dense(f"{CONTROLLER}/output/add_output_layer", HIDDEN, config.act_space_add))
    if not config.use_sep_net:
        return [*layers, Dense(f"{CONTROLLER}/DenseLayer4", HIDDEN, 1)]
    return [
        *layers,
        Dense(f"{VALUE_NET}/DenseLayer1", OBSERVATIONS, HIDDEN, norm),
        Dense(f"{VALUE_NET}/DenseLayer2", HIDDEN, HIDDEN, norm),
        Dense(f"{VALUE_NET}/DenseLayer4", HIDDEN, 1),
    ]


def initial_weights(config: AgentConfig) -> dict[str, np.ndarray]:
    """Every variable of the policy, moving statistics included."""
    rng = np.random.default_rng(config.seed)
    weights = {}
    for layer in dense_layers(config):
        weights[f"{layer.name}/weights"] = _draw(config, layer, (layer.inputs, layer.outputs), rng)
        weights[f"{layer.name}/bias"] = _draw(config, layer, (layer.outputs,), rng)
        if "/output" in layer.name:
            weights[f"{layer.name}/weights"] *= config.output_scale
        if layer.batch_norm:
            weights |= _batch_norm_weights(f"{layer.name}/batch_norm", layer.outputs)
    return weights | _tower_weights(rng) if config.add_image else weights


def _tower_weights(rng: np.random.Generator) -> dict[str, np.ndarray]:
    weights = {}
    for name, shape in tower.kernels(RESNET, HIDDEN).items():
        weights[f"{name}/kernel"] = initializers.normal(rng, shape, 0.02)
        weights[f"{name}/bias"] = np.zeros(shape[-1], np.float32)
    for name, channels in tower.batch_norms(RESNET).items():
        weights |= _batch_norm_weights(name, channels)
    return weights


def _batch_norm_weights(name: str, channels: int) -> dict[str, np.ndarray]:
    return {f"{name}/{leaf}": np.full(channels, value, np.float32) for leaf, value in _BATCH_NORM.items()}


def _draw(config: AgentConfig, layer: Dense, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """The original's `normal` has a negative mean, and its `xavier` gives `output` the added layer's fan-out."""
    if config.initial_type == "original":
        return initializers.uniform(rng, shape, 0.002)
    if config.initial_type == "normal":
        deviation = math.sqrt(1 / layer.inputs)
        return initializers.normal(rng, shape, deviation, mean=0.0 if config.corrected else -deviation)
    if config.initial_type == "xavier":
        fan_out = config.act_space_add if layer.name.endswith("/output") and not config.corrected else layer.outputs
        return initializers.uniform(rng, shape, math.sqrt(6 / (layer.inputs + fan_out)))
    if config.initial_type == "he" and len(shape) == 2:
        return initializers.normal(rng, shape, math.sqrt(2 / layer.inputs))
    return np.zeros(shape, np.float32)


def is_trained(name: str, config: AgentConfig) -> bool:
    """Whether Adam changes the variable."""
    layer, leaf = name.split("/")[-2:]
    return not leaf.startswith("moving_") and not (config.freeze_head and layer in ("DenseLayer1", "DenseLayer2"))


def old_name(name: str) -> str:
    """The old policy's twin of a variable."""
    return OLD_POLICY + name.removeprefix(POLICY)


def is_thought_checkpoint(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint holds this network, of any generation."""
    return f"{CONTROLLER}/DenseLayer1/weights" in checkpoint.arrays


def modernise(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint under today's names: the 2019 files call the action layer `tech_output`."""
    if not is_thought_checkpoint(checkpoint):
        raise UserError(
            f"{checkpoint.path} is not a Thought-SC2 checkpoint: it has no {CONTROLLER}/DenseLayer1/weights, "
            f"but {', '.join(sorted(checkpoint.arrays)[:3])}"
        )
    arrays = {name.replace("/tech_output/", "/output/"): array for name, array in checkpoint.arrays.items()}
    return checkpoint.replace(arrays=arrays)


def match(config: C, checkpoint: Checkpoint, *, additions: bool = True) -> C:
    """The settings with the architecture that the checkpoint's names and shapes show. Given flags must agree.

    Args:
        config: The settings so far.
        checkpoint: After `modernise`.
        additions: False leaves the added inputs, added actions and image as they are, for a transfer.
    """
    arrays = checkpoint.arrays
    found: dict[str, object] = {
        "use_bn": f"{CONTROLLER}/DenseLayer1/batch_norm/beta" in arrays,
        "use_sep_net": f"{VALUE_NET}/DenseLayer1/weights" in arrays,
    }
    if found["use_bn"] and found["use_sep_net"]:
        found["network"] = "add_bn" if f"{CONTROLLER}/DenseLayer2/batch_norm/beta" in arrays else "main"
    if additions:
        found["ob_space_add"] = len(arrays.get(f"{CONTROLLER}/DenseLayer3/weights", ()))
        found["act_space_add"] = len(arrays.get(f"{CONTROLLER}/output/add_output_layer/bias", ()))
        found["add_image"] = any(name.startswith(f"{RESNET}/") for name in arrays)
    if clashes := [name for name in found if name in config.given and getattr(config, name) != found[name]]:
        has = ", ".join(f"--{name}={found[name]}" for name in clashes)
        raise UserError(f"the checkpoint {checkpoint.path} was built with {has}. Say the same, or leave it out.")
    return config.replace(**found)
