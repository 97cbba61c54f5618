"""From a checkpoint to the model of the system that wrote it."""

import os
import pkgutil
from collections.abc import Mapping
from typing import Any

from tfdist.checkpoint import Checkpoint, load
from tfdist.console import say
from tfdist.errors import UserError
from tfdist.rl.model import Model

# By the command that stores its name in a checkpoint. An original's checkpoint goes to the first that recognises it.
_MODELS = {
    "thought_game": "tfdist.thought_sc2.inference:ThoughtModel",
    "source_game": "tfdist.thought_sc2.inference:ThoughtModel",
    "async_q": "tfdist.async_q.inference:AsyncQModel",
    "unreal": "tfdist.unreal.inference:UnrealModel",
    "dl2": "tfdist.dl2.inference:DL2Model",
    "ppo": "tfdist.ppo.inference:GymModel",
}


def load_model(path: str | os.PathLike[str], **settings: Any) -> Any:
    """Loads a checkpoint of any of the systems, written by tfdist or by an original.

    Args:
        path: A directory, a prefix, or any file of a checkpoint.
        **settings: Flags of the command that trained it, for what shapes cannot tell. They win over stored settings.

    Returns:
        A model whose `system` names the system and whose `predict` runs the network.

    Raises:
        UserError: There is no such checkpoint, it is damaged, or no system recognises it.
    """
    checkpoint = load(path)
    return build_model(require_model_class(checkpoint), checkpoint, settings)


def model_class(checkpoint: Checkpoint) -> type[Model[Any]] | None:
    """The model that can read the checkpoint."""
    if checkpoint.command is not None:
        return pkgutil.resolve_name(_MODELS[checkpoint.command]) if checkpoint.command in _MODELS else None
    candidates = map(pkgutil.resolve_name, dict.fromkeys(_MODELS.values()))
    return next((candidate for candidate in candidates if candidate.recognises(checkpoint)), None)


def require_model_class(checkpoint: Checkpoint) -> type[Model[Any]]:
    """`model_class`, or an error that says what the checkpoint is instead."""
    if (found := model_class(checkpoint)) is None:
        origin = (
            f"is from {checkpoint.command}"
            if checkpoint.command
            else f"holds {', '.join(sorted(checkpoint.arrays)[:4])}"
        )
        raise UserError(
            f"{checkpoint.path} is not a checkpoint of Thought-SC2, PPO, async Q, UNREAL or DL2: it {origin}"
        )
    return found


def build_model(model: type[Model[Any]], checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Model[Any]:
    """The model, with `settings` over the stored ones."""
    config = model.config_class.of(**settings).inherit(checkpoint.settings, same_run=True)
    built = model(checkpoint, config)
    say(f"Loaded {checkpoint.path}.")
    return built
