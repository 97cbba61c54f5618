"""Imports a user's own code, which a flag names as module:name."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfdist.envs.user_code import live, trust
from tfdist.errors import UserError
from tfdist.settings import suggest


def look_in_current_folder(module_name: str) -> None:
    """Puts the current folder on Python's path for good, if the module is there. Python does that for a script too."""
    folder, top = Path.cwd(), module_name.partition(".")[0]
    is_here = top and ((folder / top).is_dir() or (folder / f"{top}.py").is_file())
    if is_here and top not in sys.modules and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def find_callable(flag: str, value: str) -> Callable[..., Any]:
    """The function or class that `value` names. An error names `flag` as its source."""
    if handed_over := live.find(value):
        return handed_over
    trust.require(flag, value)
    module_name, name = trust.module_of(value), value.strip().rpartition(":")[2]
    if not module_name or not name:
        raise UserError(f"--{flag}={value}: write module:function, as in mine:schedule for a function in ./mine.py.")
    look_in_current_folder(module_name)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise UserError(
            f"--{flag}={value}: cannot import {module_name} ({type(error).__name__}: {error}). It is looked for in the "
            "current folder and on PYTHONPATH."
        ) from None
    if not callable(found := getattr(module, name, None)):
        if module_name == live.MAIN:
            raise live.missing(flag, value)
        where = getattr(module, "__file__", None) or module_name
        raise UserError(f"--{flag}={value}: {where} has no function {name}.{suggest(name, dir(module))}")
    return found
