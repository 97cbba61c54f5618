"""What a Thought-SC2 checkpoint of any generation says about its network."""

from typing import TypeVar

from tfdist.checkpoint import Checkpoint
from tfdist.errors import UserError
from tfdist.thought_sc2.config import AgentConfig
from tfdist.thought_sc2.network import CONTROLLER, RESNET, VALUE_NET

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
