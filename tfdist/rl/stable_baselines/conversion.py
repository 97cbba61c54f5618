"""For `--init_from`: turns an agent into the checkpoint that one of tfdist's trainers would have written."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from tfdist.checkpoint import Checkpoint
from tfdist.checkpoint.names import TARGET_SCOPE
from tfdist.console import log
from tfdist.envs.wrappers.stable_baselines import TimeFeature
from tfdist.errors import UserError
from tfdist.rl.agent.config import OBSERVATIONS, RETURNS
from tfdist.rl.agent.environment import action_bounds
from tfdist.rl.distributions import LOG_TEMPERATURE
from tfdist.rl.stable_baselines import files
from tfdist.rl.stable_baselines.design import LSTM
from tfdist.rl.stable_baselines.model import StableBaselinesConfig, StableBaselinesModel
from tfdist.rl.stable_baselines.surroundings import number
from tfdist.settings import Sources
from tfdist.settings.fields import shell_flags

_CLIP, _EPSILON = 10.0, 1e-8  # Those of the trainers' normalisation.
_REPLAY_FIRST = 20_000  # The most steps that are played before a replay is learnt from.
# By algorithm, with the empty name for the actor-critics: the trainers, and a flag that only they have.
_TRAINERS = {"": ("ppo, a3c or impala", "lstm_size"), "DQN": ("dqn", "dueling"), "SAC": ("sac", "target_entropy")}


@dataclasses.dataclass(frozen=True)
class Converted(Checkpoint):
    """`preferred` has the flags whose defaults are to suit the agent, although its weights do not fix them."""

    preferred: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def as_checkpoint(path: Path, command: str, sources: Sources[Any]) -> Converted:
    """The agent at `path`, as a checkpoint of the trainer `command` whose settings come from `sources`."""
    told = sources.for_class(StableBaselinesConfig).resolve()
    model = StableBaselinesModel(files.read(path), told)
    design = model.design
    if obstacle := _obstacle(model):
        raise UserError(f"--init_from: no trainer has {obstacle}, as {path} does. It can still be played and exported.")
    trainers, their_flag = _TRAINERS["" if design.is_actor_critic else design.algorithm]
    if their_flag not in sources.settings_class.flags():
        raise UserError(f"--init_from: {path} is an agent of {design.algorithm}, so train it with tfdist {trainers}")
    try:
        arrays, settings, preferred = _arrays(model), _settings(model), _preferred(model, sources)
    except ValueError as error:
        raise UserError(f"--init_from: {path} is an agent of stable-baselines 2, but {error}") from None
    log.info(f"The defaults for this agent are {shell_flags(preferred)}.")
    known = sources.settings_class.defaults()
    settings = {name: value for name, value in settings.items() if name in known}
    return Converted(path, arrays, command, settings, preferred=preferred)


def _obstacle(model: StableBaselinesModel) -> str:
    """What the agent has and the trainers lack, if anything."""
    design, around, shape = model.design, model.surroundings, model.observations.shape or ()
    if design.is_actor_critic:
        is_plain = design.shared[-1:] == (LSTM,) and not design.policy + design.value
        is_plain |= not design.shared and design.policy == design.value
    else:
        is_plain = not design.convolutions or (design.algorithm == "DQN" and not design.dueling)
    pixels = spaces.Box(0, 255, (*shape[:1], *shape[:1], *shape[2:]), np.uint8)
    obstacles = {
        f"the networks of {design.algorithm}": design.algorithm in ("TD3", "DDPG"),
        "hindsight replay": model.goal,
        "this arrangement of layers": not is_plain,
        "this layer normalisation": design.layer_norm and (design.lstm_size or design.activation != "relu"),
        "convolutions on anything but square images of bytes": design.convolutions and model.observations != pixels,
        "this frame stack": model.stack != (4 if model.plays_atari else 1),
        f"a clip_obs other than {_CLIP:g}": around.observations and around.clip != _CLIP,
    }
    return next((name for name, applies in obstacles.items() if applies), "")


def _arrays(model: StableBaselinesModel) -> dict[str, np.ndarray]:
    design, around = model.design, model.surroundings
    if design.algorithm == "SAC":
        model.network.add_critics()
    arrays: dict[str, Any] = dict(model.network.arrays)
    if design.algorithm == "SAC" and LOG_TEMPERATURE not in arrays:
        arrays[LOG_TEMPERATURE] = math.log(max(number(model.checkpoint.data.get("ent_coef")), _EPSILON))
    variance = around.returns.variance.item() if around.returns else 1.0
    if not design.is_actor_critic:
        # These trainers learn values in the rewards' own units, and their target networks start as copies.
        for name in arrays:
            if name.startswith(("q/head/", "value/head/", "critic0/head/", "critic1/head/")):
                arrays[name] = arrays[name] * math.sqrt(variance)
        if LOG_TEMPERATURE in arrays:
            arrays[LOG_TEMPERATURE] = arrays[LOG_TEMPERATURE] + math.log(variance) / 2
        arrays |= {TARGET_SCOPE + name: x for name, x in arrays.items() if not name.startswith("policy/")}
    elif around.returns:
        arrays |= {f"{RETURNS}/mean": 0, f"{RETURNS}/variance": variance}
    if moments := around.observations:
        arrays[f"{OBSERVATIONS}/mean"] = moments.mean.ravel()
        arrays[f"{OBSERVATIONS}/variance"] = np.maximum(moments.variance.ravel() - _EPSILON, 0)
    return {name: np.asarray(x, np.float32) for name, x in arrays.items()}


def _settings(model: StableBaselinesModel) -> dict[str, Any]:
    """Those that describe the network and the spaces. Each trainer has some of them."""
    design, around, space = model.design, model.surroundings, model.observations
    shape = space.shape if isinstance(space, spaces.Box) else (spaces.flatdim(space),)
    settings = {
        "hidden_sizes": design.shared[:-1] or design.policy,
        "activation": design.activation,
        "lstm_size": design.lstm_size,
        "layer_norm": design.layer_norm,
        "dueling": design.dueling,
        "normalize_observations": bool(around.observations),
        "normalize_returns": bool(around.returns),
        "start_inside_bounds": False,
        # The moments go on from as many samples as they have seen. Any count at all spares a random start.
        "earlier_steps": max([1, *(moments.samples for moments in (around.observations, around.returns) if moments)]),
        "observation_shape": shape,
        "images": design.convolutions,
        "action_shape": model.actions.shape,
        "discrete": not isinstance(model.actions, spaces.Box),
        "action_bounds": action_bounds(model.actions, "the agent"),
        "env_name": model.config.env_name,
    }
    if design.convolutions:
        settings |= {"image_size": shape[0], "atari_protocol": model.plays_atari}
    return settings


def _preferred(model: StableBaselinesModel, sources: Sources[Any]) -> dict[str, Any]:
    """The values were learnt for the agent's discount. And the defaults for fresh weights would undo its skill."""
    share = 0.003 if model.design.algorithm == "DQN" else 0.1  # A small change in Q changes the greedy action.
    rate = share * sources.settings_class.defaults()["learning_rate"]
    gamma = number(model.checkpoint.data.get("gamma"))
    preferred: dict[str, Any] = {"gamma": gamma, "learning_rate": float(f"{rate:g}")}
    if not model.design.is_actor_critic:  # Values that are fitted to a few episodes forget all other states.
        preferred |= {"learning_starts": min(sources.resolve().total_steps // 2, _REPLAY_FIRST), "n_step": 1}
    if model.has_time_feature:
        preferred["env_wrappers"] = (f"{TimeFeature.__module__}:{TimeFeature.__name__}",)
    return preferred
