"""What a Thought-SC2 checkpoint of any generation says about its network, and the counters that it holds."""

from typing import Any, TypeVar

import numpy as np

from tfdist.checkpoint import Checkpoint
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.settings.fields import shell_flags
from tfdist.thought_sc2.config import TRAINED_SUMS, AgentConfig
from tfdist.thought_sc2.network import CONTROLLER, RESNET, VALUE_NET
from tfdist.training.session import Session

C = TypeVar("C", bound=AgentConfig)
_SPARE = "MiniPolicyNN/(old_policy|PPO)/"  # The copy from before an update, and the tallies.


def is_thought_checkpoint(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint holds this network, of any generation."""
    return f"{CONTROLLER}/DenseLayer1/weights" in checkpoint.arrays


def modernise(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint under today's names: the 2019 files call the action layer `tech_output`."""
    if not is_thought_checkpoint(checkpoint):
        hint = checkpoint.rename_hint({f"{CONTROLLER}/DenseLayer1/weights": (None, 64)})
        raise UserError(
            f"{checkpoint.path} is not a Thought-SC2 checkpoint: it has no {CONTROLLER}/DenseLayer1/weights, "
            f"but {', '.join(sorted(checkpoint.arrays)[:3])}.{hint}"
        )
    arrays = {name.replace("/tech_output/", "/output/"): array for name, array in checkpoint.arrays.items()}
    return checkpoint.replace(arrays=arrays, spare=_SPARE)


def with_2019_names(arrays: Arrays) -> Arrays:
    """The arrays under both names, so that the scripts of every generation can restore them."""
    return {**arrays, **{name.replace("/output/", "/tech_output/"): array for name, array in arrays.items()}}


def family(checkpoint: Checkpoint) -> str:
    """The generation of the scripts that wrote it. Ask before `modernise`."""
    if any("/tech_output/" in name for name in checkpoint.arrays):
        return checkpoint.settings.get("network", "2019")
    return checkpoint.settings.get("network", "main" if "global_step" in checkpoint.arrays else "add_bn")


def architecture(checkpoint: Checkpoint, *, additions: bool = True) -> dict[str, Any]:
    """The settings that a checkpoint's names and shapes show, after `modernise`. A transfer ignores its `additions`."""
    arrays = checkpoint.arrays
    found: dict[str, Any] = {
        "use_bn": f"{CONTROLLER}/DenseLayer1/batch_norm/beta" in arrays,
        "use_sep_net": f"{VALUE_NET}/DenseLayer1/weights" in arrays,
    }
    found["base_inputs"] = len(arrays[f"{CONTROLLER}/DenseLayer1/weights"])
    if (bias := arrays.get(f"{CONTROLLER}/output/bias")) is not None:
        found["base_actions"] = len(bias)
    if found["use_bn"] and found["use_sep_net"]:
        found["network"] = "add_bn" if f"{CONTROLLER}/DenseLayer2/batch_norm/beta" in arrays else "main"
    if additions:
        found["ob_space_add"] = len(arrays.get(f"{CONTROLLER}/DenseLayer3/weights", ()))
        found["act_space_add"] = len(arrays.get(f"{CONTROLLER}/output/add_output_layer/bias", ()))
        found["add_image"] = any(name.startswith(f"{RESNET}/") for name in arrays)
        sums = [kind for kind in TRAINED_SUMS if any(name.startswith(f"{CONTROLLER}/{kind}") for name in arrays)]
        if sums:
            found["weighted_sum_type"] = sums[0]
    return found


def match(config: C, checkpoint: Checkpoint) -> C:
    """The settings with the checkpoint's architecture. Given flags must agree."""
    found = architecture(checkpoint)
    if found["ob_space_add"] and config.weighted_sum_type in TRAINED_SUMS:
        found.setdefault("weighted_sum_type", "AddWeight")
    clashes = {name: value for name, value in found.items() if name in config.given and getattr(config, name) != value}
    if clashes:
        has = shell_flags(clashes)
        raise UserError(f"the checkpoint {checkpoint.path} was built with {has}. Say the same, or leave it out.")
    return config.replace(**found)


def counters(session: Session) -> Arrays:
    """What the original's Saver expects beside the weights. Its add_bn calls the iteration `global_steps`."""
    wins, games, returns, shares = session.state.get("tally", (0, 0, 0, 0))
    iteration = max(session.step - 1, 0)
    return {
        "results_sum": np.array(wins, np.float32),
        "game_num": np.array(games, np.float32),
        "MiniPolicyNN/PPO/train_inp/returns_sum": np.array(returns, np.float32),
        "MiniPolicyNN/PPO/train_inp/proc_num": np.array(shares, np.float32),
        "global_steps": np.array(iteration, np.float32),
        "iter_steps": np.array(iteration, np.int32),
        "global_step": np.array(min(session.state.get("minibatches", 0), np.iinfo(np.int32).max), np.int32),
    }
