"""Carries the attributes of a user's hooks from one coordinator's process to the next, and back to the caller.

They go with the checkpoints: a run that returns to an earlier step finds its hooks as they were then, so that they hold
every step once. They are pickled, and so stay in nameless files of this launch, never in the run's folder.
"""

import contextlib
import io
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cloudpickle

from tfdist.process.children import Descriptor

Pickled = dict[tuple[int, str], bytes]  # By a hook's index and an attribute's name.
# What all the coordinators of a launch share: three open files, or none in one process, where hooks are never copied.
# Records go to the first two in turn, so that one is whole and has its checkpoint whenever a kill comes. The third has
# the attributes at the run's end.
HookMemory = Sequence[Descriptor]


class _Record(NamedTuple):
    step: int
    written: float
    attributes: Pickled


@contextlib.contextmanager
def kept_for(hooks: Sequence[object]) -> Iterator[HookMemory]:
    """The memory of one launch. After the block, the hooks have what their copies in the last coordinator had."""
    with contextlib.ExitStack() as stack:
        memory = [Descriptor(stack.enter_context(tempfile.TemporaryFile()).fileno()) for _ in range(3)]
        try:
            yield memory
        finally:
            if records := list(filter(None, map(_read, memory))):
                _assign(hooks, [*hooks, None], max(records, key=lambda record: record.written).attributes)


class Carrier:
    """One coordinator's use of the memory. Make it before any hook has run: it carries only what changes after that.

    Args:
        memory: The launch's.
        given: The caller's hooks.
        system: The system that is trained.
        own: The hooks that it made. Those that are tfdist's keep what they need in `session.state`.
    """

    def __init__(self, memory: HookMemory, given: Sequence[object], system: object, own: Sequence[object]) -> None:
        self._files = memory
        self._known = [*given, system, *own]
        self._carried = [*given, None, *(None if type(hook).__module__.startswith("tfdist.") else hook for hook in own)]
        self._at_launch = self._pickled() if memory else {}
        self._turn, self._step = 0, -1

    def recall(self, step: int) -> None:
        """Gives the hooks what they had at the checkpoint of that step."""
        records = {turn: record for turn, file in enumerate(self._files[:2]) if (record := _read(file))}
        if records:  # After a damaged checkpoint no record may be of this step, so the nearest is taken.
            turn = min(records, key=lambda turn: abs(records[turn].step - step))
            _assign(self._carried, self._known, records[turn].attributes)
            self._turn = 1 - turn
            self._step = records[turn].step

    def remember(self, step: int) -> None:
        """Call it before the checkpoint of that step is written. Only a step's first call counts."""
        if step != self._step:
            self._write(self._turn, step)
            self._turn, self._step = 1 - self._turn, step

    def hand_back(self, step: int) -> None:
        """Leaves the attributes for the caller, once the hooks have ended."""
        self._write(2, step)

    def _write(self, index: int, step: int) -> None:
        if not self._files:
            return
        changed = dict(self._pickled().items() - self._at_launch.items())
        with os.fdopen(self._files[index], "wb", closefd=False) as file:
            file.seek(0)
            file.truncate()
            pickle.dump(_Record(step, time.monotonic(), changed), file)

    def _pickled(self) -> Pickled:
        pickled = {}
        for index, hook in enumerate(self._carried):
            for name, value in list(getattr(hook, "__dict__", {}).items()):
                with contextlib.suppress(Exception):  # Such as an open file, or the session.
                    _HookPickler(file := io.BytesIO(), self._known).dump(value)
                    pickled[index, name] = file.getvalue()
        return pickled


def _read(descriptor: int) -> _Record | None:
    with os.fdopen(descriptor, "rb", closefd=False) as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
        file.seek(0)
        return pickle.load(file)
    return None


def _assign(hooks: Sequence[object], known: Sequence[object], attributes: Pickled) -> None:
    for (index, name), data in attributes.items():
        if index < len(hooks):
            with contextlib.suppress(Exception):  # Some objects can be written but not read, as many exceptions are.
                vars(hooks[index])[name] = _HookUnpickler(data, known).load()


def _find_known(index: int) -> object:
    """A placeholder in a pickle, which `_HookUnpickler` replaces by the look-up of a hook or the system."""
    raise LookupError(index)


class _HookPickler(cloudpickle.Pickler):
    """Every coordinator has the hooks, the system and the script's classes already, so it refers to those."""

    def __init__(self, file: io.BytesIO, known: Sequence[object]) -> None:
        super().__init__(file)
        self._indices = {id(thing): index for index, thing in enumerate(known)}

    def reducer_override(self, thing: Any) -> Any:
        if id(thing) in self._indices:
            return _find_known, (self._indices[id(thing)],)
        if isinstance(thing, io.IOBase) and not isinstance(thing, io.StringIO | io.BytesIO):
            raise pickle.PicklingError("cloudpickle would put a file's contents in its place")
        if callable(thing) and vars(sys.modules["__main__"]).get(getattr(thing, "__qualname__", "")) is thing:
            return NotImplemented
        return super().reducer_override(thing)


class _HookUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, known: Sequence[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._known = known

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._known.__getitem__ if found is _find_known else found
