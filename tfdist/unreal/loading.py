"""Makes a checkpoint of any age look like one of today's, and completes the settings from it."""

import math
from typing import TypeVar

from tfdist.checkpoint import Checkpoint, finding
from tfdist.console import say
from tfdist.errors import UserError
from tfdist.unreal import weights
from tfdist.unreal.config import AgentSettings

S = TypeVar("S", bound=AgentSettings)


def wall_time_name(step: int) -> str:
    """The file beside a checkpoint that holds the training seconds so far."""
    return f"wall_t.{step}"


def modernised(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint under today's names. An original's gets its step from its name."""
    if checkpoint.command is not None:
        return checkpoint
    step = finding.step_of(checkpoint.path) or 0
    arrays = {weights.current_name(name): array for name, array in checkpoint.arrays.items()}
    return checkpoint.replace(arrays=arrays, step=step, env_steps=step)


def wall_time(checkpoint: Checkpoint) -> float:
    """The training seconds that an original recorded. They only feed a report of speed, so their loss stops nothing."""
    path = checkpoint.path.with_name(wall_time_name(checkpoint.step))
    try:
        seconds = float(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        say(f"Warning: {path} is missing or is not a number of seconds. Training time is counted from 0.")
        return 0.0
    return seconds


def fitted(settings: S, checkpoint: Checkpoint) -> S:
    """`settings` with what the weights' shapes tell. A head is on if it is there, unless a flag says otherwise."""
    found = weights.Architecture.of(modernised(checkpoint).arrays)
    heads = {"use_pixel_change": found.pixel_control, "use_reward_prediction": found.reward_prediction}
    settings = settings.with_defaults(**heads).replace(num_actions=found.num_actions, action_input=found.action_input)
    for name, present in heads.items():
        if getattr(settings, name) and not present:
            raise UserError(f"--{name} is on, but {checkpoint.path} was trained without that head. Add --no{name}.")
    return settings


def architecture(settings: AgentSettings) -> weights.Architecture:
    """The network that complete settings describe."""
    assert settings.num_actions is not None
    return weights.Architecture(
        settings.num_actions, settings.use_pixel_change, settings.use_reward_prediction, settings.action_input
    )
