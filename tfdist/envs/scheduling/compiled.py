"""How the simulator's inner loops are compiled.

numba renews a cached function only when its own file changes, not when a function that it calls does. After editing
one of these files, delete the `__pycache__` folders of `tfdist/envs/scheduling` and `tfdist/dl2`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])
Decorator = Callable[[Function], Function]

# One element of a structured array. Compiled code reads and writes its fields as attributes, Python by name.
Record = Any

# Counting references to every array of a `Cluster` at each call would cost more than the simulation does, so only the
# functions that allocate have numba's memory management.
_LEAN: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_ALLOCATING: dict[str, Any] = {"error_model": "numpy", "_nrt": True}

# For Python to call: compiled on first use and kept on disk. Without the GIL, so that threads run side by side.
compiled: Decorator = numba.njit(cache=True, nogil=True, **_LEAN)
compiled_allocating: Decorator = numba.njit(cache=True, nogil=True, **_ALLOCATING)

# For compiled code to call. These need no wrapper for Python, which takes longer to compile than they do.
inner: Decorator = register_jitable(**_LEAN)
inner_allocating: Decorator = register_jitable(**_ALLOCATING)
# For float32 sums, in any order and with fused multiply-adds. The simulator's float64 must round as NumPy does.
inner_vectorised: Decorator = register_jitable(**_LEAN, fastmath={"contract", "reassoc"})
