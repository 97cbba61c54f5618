"""From a checkpoint to the model of the system that wrote it."""

import contextlib
import os
import pkgutil
import shlex
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tfdist.checkpoint import Checkpoint, load, names
from tfdist.console import log
from tfdist.envs.user_code import live
from tfdist.errors import UserError
from tfdist.rl.model import Model

T = TypeVar("T")

# By the command that stores its name in a checkpoint. An original's checkpoint goes to the first that recognises it.
_MODELS = {
    "thought_game": "tfdist.thought_sc2.inference:ThoughtModel",
    "source_game": "tfdist.thought_sc2.inference:ThoughtModel",
    "async_q": "tfdist.async_q.inference:AsyncQModel",
    "unreal": "tfdist.unreal.inference:UnrealModel",
    "dl2": "tfdist.dl2.inference:DL2Model",
    "ppo": "tfdist.ppo.trainer:PPOModel",
    "a3c": "tfdist.a3c.trainer:A3CModel",
}
# A variable by which each original is known, for finding it under another name.
_LANDMARKS: list[names.Shapes] = [
    {"MiniPolicyNN/policy/policy_net/controller/DenseLayer1/weights": (None, None)},
    {"prediction/l1/w": (8, 8, None, 16)},
    {"net_-1/base_conv/W_base_conv1": (8, 8, 3, 16)},
    {"value_net/value_output/W": (None, 1)},
    {"policy_net/dense_net_1/W": (None, None)},
]
# What a model raises when it is built from arrays of any shape.
MISFITS = (UserError, ValueError, LookupError, TypeError)


def load_model(
    path: str | os.PathLike[str],
    *,
    rename: names.Rename = (),
    ignore_unused: bool = False,
    trust_code: bool = False,
    **settings: Any,
) -> Any:
    """Loads a checkpoint of any of the systems, written by tfdist or by an original.

    Args:
        path: A directory, a prefix, or any file of a checkpoint.
        rename: `"OLD=NEW,..."`, or a mapping, of name prefixes.
        ignore_unused: Go on although the network leaves weights of the checkpoint out.
        trust_code: Import the modules that the checkpoint names, although this user has not trained with them.
        **settings: Flags of the command that trained it, for what shapes cannot tell. They win over stored settings,
            and take objects as those of `learn` do.

    Returns:
        A model whose `system` names the system and whose `predict` runs the network.

    Raises:
        UserError: There is no such checkpoint, it is damaged, or it fits no system.
    """
    checkpoint = load(path, rename=rename, ignore_unused=ignore_unused)
    return build_model(require_model_class(checkpoint), checkpoint, live.named(settings) | {"trust_code": trust_code})


def model_class(checkpoint: Checkpoint) -> type[Model[Any]] | None:
    """The model that can read the checkpoint."""
    if checkpoint.command == "dl2" and checkpoint.settings.get("general_cluster"):
        return pkgutil.resolve_name("tfdist.scheduler.inference:SchedulerModel")
    if checkpoint.command is not None:
        return pkgutil.resolve_name(_MODELS[checkpoint.command]) if checkpoint.command in _MODELS else None
    candidates = map(pkgutil.resolve_name, dict.fromkeys(_MODELS.values()))
    return next((candidate for candidate in candidates if candidate.recognises(checkpoint)), None)


def require_model_class(checkpoint: Checkpoint) -> type[Model[Any]]:
    """`model_class`, or an error that says what the checkpoint is instead."""
    if (found := model_class(checkpoint)) is None:
        if checkpoint.command:
            raise UserError(
                f"{checkpoint.path} is from {checkpoint.command}, which is no system of tfdist's own. Use its script's "
                "commands `evaluate PATH` and `export PATH DIR`"
            )
        origin = f"holds {', '.join(sorted(checkpoint.arrays)[:4])}"
        nearest = nearest_by_renaming(checkpoint)
        hint = f". The shapes match {nearest[0].system}'s under other names: try {nearest[1]}" if nearest else ""
        raise UserError(
            f"{checkpoint.path} is not a checkpoint of Thought-SC2, PPO, async Q, UNREAL or DL2: it {origin}{hint}"
        )
    return found


def nearest_by_renaming(checkpoint: Checkpoint) -> tuple[type[Model[Any]], str] | None:
    """The model that the checkpoint fits under other names, and the flag that gives it those."""
    for landmark in _LANDMARKS:
        if rename := names.suggest_rename(checkpoint.arrays, landmark):
            candidate = checkpoint.read_as(rename, ignore_unused=True)
            if model := model_class(candidate):
                with contextlib.suppress(*MISFITS):
                    model(candidate, model.config_class())
                    return model, f"--rename={shlex.quote(rename)}"
    return None


def build_model(model: type[Model[Any]], checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Model[Any]:
    """The model, with `settings` over the stored ones."""
    built = _applied(model, model, checkpoint, settings)
    log.info(f"Loaded {checkpoint.path}.")
    return built


def outline(model: type[Model[Any]], checkpoint: Checkpoint, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What that model would say of itself. None of the code that the settings name is imported."""
    return _applied(model.outline, model, checkpoint, settings)


def _applied(
    function: Callable[[Checkpoint, Any], T], model: type[Model[Any]], checkpoint: Checkpoint, given: Mapping[str, Any]
) -> T:
    config = model.config_class.of(**given).inherit(checkpoint.settings, same_run=True)
    try:
        return function(checkpoint, config)
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"the settings and variables of {checkpoint.path} describe no network: {error}") from error
