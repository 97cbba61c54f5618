"""Builds a gymnasium environment from an id, in whichever process needs it."""

import importlib
import re
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from tfdist.errors import UserError
from tfdist.settings import suggest

_OLD_ATARI_ID = re.compile(r"(?P<game>\w+?)(?P<ram>-ram)?(?P<skip>Deterministic|NoFrameskip)?-v(?P<version>[034])")
_RAM_V5_ID = re.compile(r"(?P<game>ALE/\w+)-ram-v5")

# NOOP, FIRE, RIGHT, LEFT, RIGHTFIRE and LEFTFIRE in the joystick's full set. Breakout lost the last two in May 2017.
_OLD_BREAKOUT_ACTIONS = (0, 1, 3, 4, 11, 12)
_JOYSTICK_ACTIONS = 18


def make_env(env_id: str, *, num_actions: int | None = None, **kwargs: Any) -> gymnasium.Env:
    """Like `gymnasium.make`, with the Atari and ViZDoom ids registered and gym's old Atari ids as they were in 2017.

    Args:
        env_id: A gymnasium id, or `module:Id` to import the module that registers it.
        num_actions: The number of actions that a trained network expects. Six selects the old Breakout's actions and 18
            any Atari game's full set; any other mismatch is an error.
        **kwargs: Passed to `gymnasium.make`.

    Raises:
        UserError: The id is unknown or retired, its simulator is not installed, or `num_actions` does not fit it.
    """
    spec = find_spec(env_id)
    if is_atari(env_id):
        _silence_emulator()
        if num_actions == len(_OLD_BREAKOUT_ACTIONS) and spec.kwargs["game"] == "breakout":
            env = _make(spec, **{**kwargs, "full_action_space": True})
            six = gymnasium.spaces.Discrete(num_actions)
            return gymnasium.wrappers.TransformAction(env, _OLD_BREAKOUT_ACTIONS.__getitem__, six)
        if num_actions == _JOYSTICK_ACTIONS:
            kwargs["full_action_space"] = True
    env = _make(spec, **kwargs)
    if num_actions is not None and getattr(env.action_space, "n", None) != num_actions:
        env.close()
        raise UserError(
            f"the network has {num_actions} actions, but those of {env_id} are {env.action_space}. "
            "Name the environment that it was trained on with --env_name."
        )
    return env


def is_atari(env_id: str) -> bool:
    """Whether the id names a game of ale-py."""
    return find_spec(env_id).entry_point == "ale_py.env:AtariEnv"


def find_spec(env_id: str) -> EnvSpec:
    """What an id stands for. It is a quick check of the id, since no environment is built."""
    module, _, name = env_id.rpartition(":")
    if module:
        _import(module, f"It should register {name}; install it or add its folder to PYTHONPATH on every machine.")
    elif name.startswith("Vizdoom"):
        _import("vizdoom.gymnasium_wrapper", f'{name} needs ViZDoom: pip install ".[vizdoom]" in the tfdist folder.')
    _import("ale_py", "Reinstall it: pip install --force-reinstall ale-py")

    if old := _old_atari_spec(name):
        return old
    if name not in gymnasium.registry and (versions := _versions(name)):
        raise UserError(f"the environment id {name} is retired or incomplete. Use {' or '.join(versions)}.")
    if name not in gymnasium.registry:
        hint = suggest(name, gymnasium.registry) or " For an environment of your own, write the id as module:Id."
        raise UserError(f"unknown environment {env_id!r}.{hint}")
    return gymnasium.registry[name]


def _import(module: str, advice: str) -> None:
    try:
        importlib.import_module(module)
    except (ImportError, TypeError) as error:  # A name that starts with a dot raises TypeError.
        raise UserError(f"cannot import {module} ({error}). {advice}") from error


def _old_atari_spec(name: str) -> EnvSpec | None:
    """The meaning of an Atari id that ale-py has dropped or changed."""
    match = _OLD_ATARI_ID.fullmatch(name) or _RAM_V5_ID.fullmatch(name)
    game = match and gymnasium.registry.get(f"ALE/{match['game'].removeprefix('ALE/')}-v5")
    known = gymnasium.registry.get(name)
    if not match or not game or (known and known.entry_point != game.entry_point):
        return None
    if match.re is _RAM_V5_ID:
        return EnvSpec(name, game.entry_point, kwargs={**game.kwargs, "obs_type": "ram"})

    sticky = match["version"] == "0"
    fixed_skip = 3 if match["game"] == "SpaceInvaders" else 4  # At 4 its blinking lasers are never seen.
    frameskip, limit = {
        None: ((2, 5), 10_000 if sticky else 100_000),
        "Deterministic": (fixed_skip, 100_000),
        "NoFrameskip": (1, fixed_skip * 100_000),
    }[match["skip"]]
    kwargs = {
        "game": game.kwargs["game"],
        "obs_type": "ram" if match["ram"] else "rgb",
        "frameskip": frameskip,
        "repeat_action_probability": 0.25 if sticky else 0.0,
    }
    return EnvSpec(name, game.entry_point, max_episode_steps=limit, kwargs=kwargs)


def _versions(name: str) -> list[str]:
    """The registered ids that differ from `name` only in version or in the ALE namespace."""

    def stem(env_id: str) -> str:
        return re.sub(r"^ALE/|-v\d+$", "", env_id)

    return [known for known in gymnasium.registry if stem(known) == stem(name)]


def _silence_emulator() -> None:
    """Keeps the emulator from printing its banner."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def _make(spec: EnvSpec, **kwargs: Any) -> gymnasium.Env:
    # Given a spec instead of an id, gymnasium does not warn that a newer version exists.
    try:
        return gymnasium.make(spec, **{"disable_env_checker": True, **kwargs})
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise UserError(f"{spec.id} cannot be built: {error}") from error
