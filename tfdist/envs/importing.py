"""Finding a user's own code, which a flag names as module:name."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfdist.errors import UserError
from tfdist.settings import suggest


def find_callable(flag: str, value: str) -> Callable[..., Any]:
    """Looks in the current folder too, as Python does for a script. It stays on the path for the module's imports."""
    module_name, _, name = value.strip().rpartition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not module_name or not name:
        raise UserError(f"--{flag}={value}: write module:function, as in mine:schedule for a function in ./mine.py.")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise UserError(
            f"--{flag}={value}: cannot import {module_name} ({type(error).__name__}: {error}). It is looked for in the "
            "current folder and on PYTHONPATH."
        ) from None
    if not callable(found := getattr(module, name, None)):
        where = getattr(module, "__file__", None) or module_name
        raise UserError(f"--{flag}={value}: {where} has no function {name}.{suggest(name, dir(module))}")
    return found
