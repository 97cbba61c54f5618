"""Environments, wrappers and networks that a program hands over as Python objects.

Settings are text, so each object goes by a name, and a checkpoint stores nothing but that name. An object that can be
imported is named `module:name`. Any other is `__main__:name`, which only the program that has the object can resolve.
"""

import functools
import hashlib
import os
import pickle
import sys
import types
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from tfdist.envs.user_code import keywords
from tfdist.errors import UserError

MAIN = "__main__"
REGISTRY = "the registered environment"  # The name under which Gymnasium's registry is handed over.
FOLDER_VARIABLE = "TFDIST_LIVE_OBJECTS"  # Names the folder where `learn` pickles them for its tasks.
_loaded: dict[str, Any] = {}
_DEEPEST = 12  # Without a limit, the references of a closure could lead through most of the program.
_PLAIN_TYPES = (types.NoneType, bool, int, float, complex, str, bytes, range, np.generic)


class Name(str):
    """The value of a flag, with the object that it stands for."""

    thing: Any

    @classmethod
    def of(cls, thing: Any, role: str, *, by_import: bool = True) -> Self:
        """Names `thing`. Its `role` and its fingerprint tell apart two lambdas, or two closures of one function."""
        inner = getattr(thing, "func", thing)  # A functools.partial is named after its function.
        word = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        if _is_global(thing) and (by_import or thing.__module__ == MAIN):
            name = cls(f"{thing.__module__}:{word}")
        else:
            name = cls(f"{MAIN}:{word}-{role}-{fingerprint(thing)}")
        name.thing = thing
        return name


def named(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with a `Name` in place of each class or function, and with `env_kwargs` as text."""
    settings = dict(settings)
    if not isinstance(env := settings.get("env_name"), str | None):
        if not callable(env):
            raise UserError(
                f"the environment must be an id, a class or a function that makes one, and is {env!r}. Every worker "
                "needs several of its own, so write a function, such as lambda: gymnasium.make(...)."
            )
        # An imported function is called without arguments: see `factory.find_spec`.
        by_import = isinstance(env, type) or not (settings.get("env_kwargs") or settings.get("eval_env_kwargs"))
        settings["env_name"] = Name.of(env, "env", by_import=by_import)
    if not isinstance(network := settings.get("network"), str | None):
        if not callable(network) or (hasattr(network, "trainable_variables") and not isinstance(network, type)):
            raise UserError(
                f"network must be a function from the observation space to a model, and is a {type(network).__name__}. "
                "Every worker builds its own."
            )
        settings["network"] = Name.of(network, "network")
    if not isinstance(wrappers := settings.get("env_wrappers"), str | None):
        settings["env_wrappers"] = tuple(
            Name.of(wrapper, f"wrapper{index}") if callable(wrapper) else wrapper
            for index, wrapper in enumerate(wrappers if isinstance(wrappers, list | tuple) else [wrappers])
        )
    for flag in ("env_kwargs", "eval_env_kwargs"):
        if isinstance(settings.get(flag), Mapping):
            settings[flag] = keywords.to_text(settings[flag])
    return settings


def file_of(name: str, folder: str | Path) -> Path:
    """Where the object of that name is pickled."""
    return Path(folder, urllib.parse.quote(name, safe=""))


def find(name: str) -> Any:
    """The object that was handed over under this name, or None."""
    if isinstance(name, Name):
        return name.thing
    # An object is unpickled only when it is needed, since that may run TensorFlow, after which a process cannot fork.
    folder = os.environ.get(FOLDER_VARIABLE)
    if folder and name not in _loaded and file_of(name, folder).is_file():
        _loaded[name] = pickle.loads(file_of(name, folder).read_bytes())
    return _loaded.get(name)


def missing(flag: str, name: str) -> UserError:
    """The error for a name whose object only the program that trained the run had."""
    return UserError(
        f"--{flag}={name} was defined in the script or notebook that trained the run, and a checkpoint holds no code. "
        f"Put it in a module and give --{flag}=module:name, or in Python pass the object itself as {flag}."
    )


def fingerprint(thing: object) -> str:
    """A short word that follows from the code of `thing` and from the values that it is bound to.

    The same lambda has the same fingerprint in another launch, which would not be true of a hash of its pickle.
    """
    digest = hashlib.sha256()
    for piece in _pieces(thing, {}, _DEEPEST):
        digest.update(piece if isinstance(piece, bytes) else repr(piece).encode())
    return digest.hexdigest()[:8]


def _is_global(thing: object) -> bool:
    """Whether it is found under its own name in its own module."""
    module, name = getattr(thing, "__module__", None), getattr(thing, "__name__", None)
    return isinstance(name, str) and getattr(sys.modules.get(str(module)), name, None) is thing


def _pieces(thing: Any, seen: dict[int, Any], depth: int) -> Iterator[object]:
    if isinstance(thing, _PLAIN_TYPES):
        yield repr(thing)
    elif isinstance(thing, types.ModuleType):
        yield thing.__name__
    elif isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
        yield from (thing.dtype.str, thing.shape, thing.tobytes())
    elif _is_global(thing) and not (isinstance(thing, types.FunctionType) and thing.__module__ == "__main__"):
        yield thing.__module__, thing.__name__
    elif depth and id(thing) not in seen:
        seen[id(thing)] = thing
        yield type(thing).__name__
        for part in _parts(thing):
            yield from _pieces(part, seen, depth - 1)
        yield "end"


def _parts(thing: Any) -> list[Any]:
    """The objects that `thing` is made of. File names and line numbers are left out, so that code may move."""
    if isinstance(thing, types.CodeType):
        return [thing.co_code, thing.co_consts, thing.co_names]
    if isinstance(thing, types.FunctionType):
        used = {name: thing.__globals__[name] for name in _names(thing.__code__) if name in thing.__globals__}
        cells = [cell.cell_contents for cell in thing.__closure__ or () if cell != types.CellType()]
        return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, cells, used]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, Mapping):
        return [part for pair in thing.items() for part in pair]
    if isinstance(thing, set | frozenset):
        return sorted(map(fingerprint, thing))
    if isinstance(thing, list | tuple):
        return list(thing)
    if isinstance(thing, type):
        return [thing.__name__, thing.__bases__, dict(vars(thing))]
    try:
        return [list(part) if isinstance(part, Iterator) else part for part in thing.__reduce_ex__(2)]
    except Exception:  # It cannot be pickled, as a lock or a socket cannot.
        return [type(thing), getattr(thing, "__dict__", None)]


def _names(code: types.CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for nested in inner for name in _names(nested))]
