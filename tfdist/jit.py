"""How numba compiles a function, for Python or for other compiled code to call."""

import ast
import functools
import hashlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])
Decorator = Callable[[Function], Function]

# One element of a structured array. Compiled code reads and writes its fields as attributes, and Python by name.
Record = Any

# These three are for functions that compiled code calls. They get no wrapper for Python, which would take longer to
# compile than they do. Counting references to every array of a simulator at each call would cost more than the
# simulation, so only functions that allocate have numba's memory management.
inner: Decorator = register_jitable(error_model="numpy", _nrt=False, forceinline=True)
inner_allocating: Decorator = register_jitable(error_model="numpy", _nrt=True)
# This one may reorder sums and fuse multiply-adds. That suits a network, but a simulator must round as NumPy does.
inner_vectorised: Decorator = register_jitable(error_model="numpy", _nrt=False, fastmath={"contract", "reassoc"})

_IMPORTS_THE_COMPILER = re.compile(r"^(import numba|from (numba|\S+\.jit)\b)", re.MULTILINE)


def compiled(function: Function) -> Function:
    """Compiled on first use and kept on disk. It runs without the GIL, so that threads work side by side."""
    # numba renews its cache when the function's own file changes, but compiles into it the functions and constants of
    # other files too. It names the cache after the function, so the name must tell their versions apart.
    function.__qualname__ += f"_{_digest(function.__module__)}"
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache is writable, as in some containers.
        return numba.njit(**options)(function)


@functools.cache
def _digest(module: str) -> str:
    """A hash of the module and of all that it can compile from its package, however indirectly."""
    found, waiting = set(), [module]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += _compiled_imports(name)
    return hashlib.sha256("".join(map(_source, sorted(found))).encode()).hexdigest()[:12]


@functools.cache
def _compiled_imports(module: str) -> list[str]:
    """The modules of the same package from which it takes compiled code or a constant, or that it takes whole."""
    found = []
    for node in ast.parse(_source(module)).body:
        if isinstance(node, ast.ImportFrom) and node.module and node.module.split(".")[0] == module.split(".")[0]:
            for alias in node.names:
                if f"{node.module}.{alias.name}" in sys.modules:
                    found.append(f"{node.module}.{alias.name}")
                elif alias.name.isupper() or _IMPORTS_THE_COMPILER.search(_source(node.module)):
                    found.append(node.module)
    return found


@functools.cache
def _source(module: str) -> str:
    path = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    return path.read_text(encoding="utf-8") if path.suffix == ".py" and path.is_file() else ""
