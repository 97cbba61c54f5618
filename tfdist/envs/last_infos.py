"""`--log_info`: the numbers that episodes leave in their last `info`."""

import contextlib
import contextvars
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfdist.console import log
from tfdist.settings import suggest

TRAINING, EVALUATION = "episode", "eval"  # The two kinds of episode, by the prefix of their tags.
_PATIENCE = 100  # A key may be there for only some endings, so it is reported as missing after this many episodes.
_NAMES_KEPT = 30

_current: contextvars.ContextVar[tuple[str, Sequence[str], dict[str, Any]] | None]
_current = contextvars.ContextVar("last_infos", default=None)


@contextlib.contextmanager
def recording(kind: str, keys: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Collects, for an `InfoReader`, what `record` is given on this thread for that kind of episode."""
    found: dict[str, Any] = {"entries": [], "names": []}
    token = _current.set((kind, keys, found) if keys else None)
    try:
        yield found
    finally:
        _current.reset(token)


def record(kind: str, info: Mapping[str, Any]) -> None:
    """Notes an episode's last `info`, if anyone is `recording`."""
    if (current := _current.get()) and current[0] == kind:
        _, keys, found = current
        found["entries"].append({key: _number(info[key]) for key in keys if key in info})
        found["names"] = found["names"] or [name for name in map(str, info) if "tfdist" not in name][:_NAMES_KEPT]


def _number(value: Any) -> float | str:
    with contextlib.suppress(TypeError, ValueError):
        if (array := np.asarray(value)).size == 1 and array.dtype.kind in "biuf":
            return number if math.isfinite(number := float(array.item())) else "NaN or infinity"
    return type(value).__name__


class InfoReader:
    """Averages recordings, and says once for each key if it is missing, is no number, or has a name that is taken."""

    def __init__(self, kind: str, keys: Sequence[str]) -> None:
        self._kind, self._missing = kind, list(keys)
        self._names: list[str] = []
        self._episodes = 0
        self._told: set[str] = set()

    def means(self, recordings: Sequence[Mapping[str, Any]], taken: Sequence[str] = ()) -> dict[str, float]:
        """The mean of each key over the episodes that had it, but for the keys that are `taken` by other figures."""
        numbers: dict[str, list[float]] = {}
        for found in recordings:
            self._names = self._names or found["names"]
            self._episodes += len(found["entries"])
            for key, value in (item for entry in found["entries"] for item in entry.items()):
                if key in self._missing:
                    self._missing.remove(key)
                if key in taken:
                    self._tell(key, f"{self._kind}/{key} is the system's own, and stays so. Rename the key")
                elif isinstance(value, str):
                    self._tell(key, f"an info has a {value} there, and {self._kind}/{key} takes only finite numbers")
                else:
                    numbers.setdefault(key, []).append(value)
        if self._episodes >= _PATIENCE:
            self.tell_of_missing()
        return {key: statistics.fmean(values) for key, values in numbers.items()}

    def tell_of_missing(self) -> None:
        """Warns of the keys that no episode has had so far."""
        episodes = f"{self._episodes} {'training' if self._kind == TRAINING else 'evaluation'} episodes"
        others = f"Their last info has {', '.join(self._names) or 'no keys'}"
        for key in self._missing:
            self._tell(key, f"none of {episodes} has ended with that key.{suggest(key, self._names)} {others}")

    def _tell(self, key: str, problem: str) -> None:
        if key not in self._told:
            self._told.add(key)
            log.warning(f"--log_info={key}: {problem}.")
