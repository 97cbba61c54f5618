"""An environment that is named by its class or its function, with no id registered for it."""

import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from tfdist.envs import live
from tfdist.errors import UserError


def spec_of(env_id: str) -> EnvSpec | None:
    """The spec of `module:name`, once the module is imported. None if that is no class or function."""
    module, _, name = env_id.rpartition(":")
    handed_over = live.find(env_id)
    if not callable(make := handed_over or getattr(sys.modules.get(module), name, None)):
        if module == live.MAIN:
            raise live.missing("env_name", env_id)
        return None
    # A checkpoint chooses both the name and the arguments, so it must not be able to call just anything with them.
    takes_arguments = bool(handed_over) or (isinstance(make, type) and issubclass(make, gymnasium.Env))

    def entry_point(**arguments: Any) -> gymnasium.Env:
        if "render_mode" in arguments and not _accepts(make, "render_mode"):
            del arguments["render_mode"]
        if arguments.keys() - {"render_mode"} and not takes_arguments:
            raise UserError(f"--env_kwargs is for an id or a gymnasium.Env class, which {env_id} is not")
        try:
            inspect.signature(make).bind(**arguments)
        except TypeError as error:
            raise UserError(f"{env_id} cannot be called with --env_kwargs={arguments}: {error}") from None
        if not isinstance(env := make(**arguments), gymnasium.Env):
            raise UserError(f"{env_id} must give a gymnasium.Env, and gave {env!r}")
        return env

    return EnvSpec(re.sub(r"[^\w:.-]", "_", env_id), entry_point)


def _accepts(function: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())
