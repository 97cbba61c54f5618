"""What a Thought-SC2 checkpoint of any generation says about its network, and the counters that it holds."""

from typing import TypeVar

import numpy as np

from tfdist.checkpoint import Checkpoint
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.thought_sc2.config import AgentConfig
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
