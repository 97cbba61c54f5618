"""How the simulator's inner loops are compiled. Those that Python calls take `tfdist.jit.compiled`.

numba renews a cached function only when its own file changes, not when a function that it calls does. After editing
one of these files, delete the `__pycache__` folders of `tfdist/envs/scheduling` and `tfdist/dl2`.
"""

from collections.abc import Callable
from typing import Any

from numba.core import event
from numba.extending import register_jitable

from tfdist.console import log
from tfdist.jit import Function

Decorator = Callable[[Function], Function]

# One element of a structured array. Compiled code reads and writes its fields as attributes, Python by name.
Record = Any

# For compiled code to call. These need no wrapper for Python, which takes longer to compile than they do. Counting
# references to every array of a `Cluster` at each call would cost more than the simulation, so only the functions that
# allocate have numba's memory management.
inner: Decorator = register_jitable(error_model="numpy", _nrt=False, forceinline=True)
inner_allocating: Decorator = register_jitable(error_model="numpy", _nrt=True)
# For float32 sums, in any order and with fused multiply-adds. The simulator's float64 must round as NumPy does.
inner_vectorised: Decorator = register_jitable(error_model="numpy", _nrt=False, fastmath={"contract", "reassoc"})


class _Notice(event.Listener):
    """Explains the wait, once in a process. Loading from the disk is no event."""

    _said = False

    def on_start(self, compilation: event.Event) -> None:
        module = compilation.data["dispatcher"].py_func.__module__ or ""
        if module.startswith(__package__) and not self._said:
            self._said = True
            log.info("Compiling the simulator, which can take a minute. Later runs load it from the disk.")

    def on_end(self, compilation: event.Event) -> None:
        pass


event.register("numba:compile", _Notice())
