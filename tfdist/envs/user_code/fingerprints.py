"""Tells functions apart that have no name to import them by, such as two lambdas."""

import functools
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_DEEPEST = 12  # Without a limit, the references of a closure could lead through most of the program.
_PLAIN = (types.NoneType, bool, int, float, complex, str, bytes, range, np.generic)


def fingerprint(thing: object) -> str:
    """A short word that follows from the code of `thing` and from the values that it is bound to.

    The same lambda has the same fingerprint in another launch, which would not be true of a hash of its pickle.
    """
    digest = hashlib.sha256()
    for piece in _pieces(thing, {}, _DEEPEST):
        digest.update(piece if isinstance(piece, bytes) else repr(piece).encode())
    return digest.hexdigest()[:8]


def is_global(thing: object) -> bool:
    """Whether it is found under its own name in its own module."""
    module, name = getattr(thing, "__module__", None), getattr(thing, "__name__", None)
    return isinstance(name, str) and getattr(sys.modules.get(str(module)), name, None) is thing


def _pieces(thing: Any, seen: dict[int, Any], depth: int) -> Iterator[object]:
    if isinstance(thing, _PLAIN):
        yield repr(thing)
    elif isinstance(thing, types.ModuleType):
        yield thing.__name__
    elif isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
        yield from (thing.dtype.str, thing.shape, thing.tobytes())
    elif is_global(thing) and not (isinstance(thing, types.FunctionType) and thing.__module__ == "__main__"):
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
