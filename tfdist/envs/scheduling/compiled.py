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

# For Python to call: compiled on first use and kept on disk. Without the GIL, so that threads run side by side.
compiled: Decorator = numba.njit(cache=True, nogil=True, error_model="numpy")

# For compiled code to call. These need no wrapper for Python, which takes longer to compile than they do. Counting
# references to every array of a `Cluster` at each call would cost more than the simulation, so only the functions that
# allocate have numba's memory management.
inner: Decorator = register_jitable(error_model="numpy", _nrt=False)
inner_allocating: Decorator = register_jitable(error_model="numpy", _nrt=True)
# For float32 sums, in any order and with fused multiply-adds. The simulator's float64 must round as NumPy does.
inner_vectorised: Decorator = register_jitable(error_model="numpy", _nrt=False, fastmath={"contract", "reassoc"})
