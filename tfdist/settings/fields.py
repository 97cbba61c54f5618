"""Frozen, validated settings. A field made with `flag` is also a command-line flag."""

from __future__ import annotations

import dataclasses
import difflib
import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

from tfdist.errors import UserError


@dataclasses.dataclass(frozen=True)
class FlagInfo:
    """What `flag` records about a field."""

    help: str
    minimum: float | None = None
    above: float | None = None
    maximum: float | None = None
    choices: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    sticky: bool = False
    inert: bool = False
    per_task: bool = False

    def check(self, name: str, value: object) -> None:
        """Raises `UserError` unless `value` is allowed."""
        if isinstance(value, tuple):
            for item in value:
                self.check(name, item)
        elif isinstance(value, str):
            if self.choices and value not in self.choices:
                raise UserError(f"--{name}={value}: must be one of {', '.join(self.choices)}")
        elif isinstance(value, int | float):
            if not math.isfinite(value):
                raise UserError(f"--{name}={value}: must be a finite number")
            if self.minimum is not None and value < self.minimum:
                raise UserError(f"--{name}={value}: must be at least {self.minimum}")
            if self.above is not None and value <= self.above:
                raise UserError(f"--{name}={value}: must be above {self.above}")
            if self.maximum is not None and value > self.maximum:
                raise UserError(f"--{name}={value}: must be at most {self.maximum}")


def flag(default: Any, help: str, **options: Any) -> Any:
    """Declares a dataclass field that is also a flag.

    The field's annotation gives the flag's type: `bool`, `int`, `float`, `str`, a `tuple[T, ...]` of those (comma
    separated), or any of them `| None`.

    Args:
        default: The value when the flag is not given.
        help: One or two sentences for `--help` and the manual.
        **options: `minimum`, `maximum` (inclusive) and `above` (exclusive) bound a number; `choices` lists the allowed
            words; `aliases` are other spellings. `sticky` marks what trained weights depend on: unless the flag is
            given, it takes the value stored in the checkpoint. `inert` marks an original's flag that never did
            anything. `per_task` marks a flag that may differ between the tasks of a cluster.
    """
    return dataclasses.field(default=default, metadata={"flag": FlagInfo(help, **options)})


def suggest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Returns " Did you mean ...?" for a misspelt word, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Base of every command's settings.

    Plain fields are not flags: they hold what a program works out from a checkpoint or an environment. Every value must
    survive JSON, because the chief sends the settings to its workers and stores them in checkpoints.

    Attributes:
        given: The names that the user set, on the command line or through a flagfile or preset.
    """

    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        for name, info in self.flags().items():
            info.check(name, getattr(self, name))

    @classmethod
    def flags(cls) -> dict[str, FlagInfo]:
        """The fields that are flags, by name."""
        return {field.name: field.metadata["flag"] for field in dataclasses.fields(cls) if "flag" in field.metadata}

    @classmethod
    def _names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.name != "given"]

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Builds settings from Python as if `values` had been given as flags."""
        cls._require_known(values)
        return cls(given=frozenset(values), **values)

    def overridden(self, **values: Any) -> Self:
        """A copy with `values` changed as if they had been given as flags."""
        self._require_known(values)
        return self.replace(given=self.given.union(values), **values)

    @classmethod
    def _require_known(cls, names: Iterable[str]) -> None:
        for name in names:
            if name not in cls._names():
                raise UserError(f"unknown setting {name!r}.{suggest(name, cls._names())}")

    def as_dict(self) -> dict[str, Any]:
        """Every value by name, ready for JSON."""
        return {name: getattr(self, name) for name in self._names()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Inverts `as_dict` after a trip through JSON. Settings that are newer than `stored` take their defaults."""
        return cls(**{name: _freeze(stored[name]) for name in cls._names() if name in stored})

    def replace(self, **values: Any) -> Self:
        """A copy with `values` changed."""
        return dataclasses.replace(self, **values)

    def with_defaults(self, **values: Any) -> Self:
        """A copy with `values` changed, except those that the user gave."""
        return self.replace(**{name: _freeze(value) for name, value in values.items() if name not in self.given})

    def inherit(self, stored: Mapping[str, Any]) -> Self:
        """A copy in which the sticky flags that the user did not give take a checkpoint's values."""
        sticky = [name for name, info in self.flags().items() if info.sticky and name in stored]
        return self.with_defaults(**{name: stored[name] for name in sticky})

    def differences(self, other: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The flags, per-task ones aside, that `other` has with another value, as name -> (ours, theirs)."""
        shared = [name for name, info in self.flags().items() if name in other and not info.per_task]
        pairs = {name: (getattr(self, name), _freeze(other[name])) for name in shared}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _freeze(value: Any) -> Any:
    return tuple(map(_freeze, value)) if isinstance(value, list) else value
