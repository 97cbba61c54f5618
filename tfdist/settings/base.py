"""Frozen, validated settings, and their one order of precedence: defaults, stored values, then what is given now."""

import contextlib
import dataclasses
import functools
import inspect
import re
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from tfdist import json_values
from tfdist.errors import UserError
from tfdist.settings import stored_code
from tfdist.settings.fields import FlagInfo, shell_flags, suggest

_PROVENANCE = ("given", "inherited")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Base of every command's settings.

    Plain fields are not flags: they hold what a program works out from a checkpoint or an environment. Every value must
    survive JSON, because the chief sends the settings to its workers and stores them in checkpoints.

    Attributes:
        given: The names that the user set: on the command line, through a flagfile or preset, or in the constructor.
        inherited: The names whose values came from a checkpoint, or are the defaults of a script's own flags.
    """

    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)
    inherited: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)

    def __new__(cls, *args: Any, **values: Any) -> Self:
        """Notes the constructor's arguments, which `__post_init__` cannot tell from defaults."""
        settings = super().__new__(cls)
        if values and "given" not in values:
            vars(settings)["_arguments"] = frozenset(values)
        return settings

    def __post_init__(self) -> None:
        object.__setattr__(self, "given", vars(self).pop("_arguments", self.given))
        for name, info in self.flags().items():
            info.check(name, getattr(self, name))

    def check_combination(self) -> None:
        """Raises `UserError` if values do not go together. It is called once the stored ones are known."""

    def outdated(self, stored: Mapping[str, Any]) -> set[str]:
        """The stored settings that go back to their defaults, because they followed from a flag that has changed."""
        return set()

    @classmethod
    def from_constants(cls, constants: dict[str, Any]) -> dict[str, Any]:
        """Translates an original's constants, named in lower case, wherever the flags mean something else."""
        return constants

    def changes(self, name: str, stored: Mapping[str, Any]) -> bool:
        """Whether `name` is given, with another value than the stored one."""
        return name in self.given and getattr(self, name) != _freeze(stored.get(name))

    @classmethod
    def flags(cls) -> dict[str, FlagInfo]:
        """The fields that are flags, by name."""
        return {field.name: field.metadata["flag"] for field in dataclasses.fields(cls) if "flag" in field.metadata}

    @classmethod
    def spellings(cls) -> dict[str, str]:
        """The flag that each name or alias means."""
        return {spelling: name for name, info in cls.flags().items() for spelling in (name, *info.aliases)}

    @classmethod
    def _names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.name not in _PROVENANCE]

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Every default by name. A field that must be given has `dataclasses.MISSING`."""
        return {
            field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            for field in dataclasses.fields(cls)
            if field.name not in _PROVENANCE
        }

    def non_default(self) -> set[str]:
        """The names whose values are not their defaults."""
        return {name for name, default in self.defaults().items() if getattr(self, name) != default}

    def inherited_values(self) -> dict[str, Any]:
        """What came from a checkpoint and is not a default."""
        return {name: getattr(self, name) for name in self.inherited & self.non_default()}

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Builds settings from Python as if `values` had been given as flags."""
        cls._require_known(values)
        return cls(given=frozenset(values), **values)

    def overridden(self, **values: Any) -> Self:
        """A copy with `values` changed as if they had been given as flags."""
        self._require_known(values)
        return self.replace(given=self.given.union(values), inherited=self.inherited.difference(values), **values)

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
        return cls(given=frozenset(), **cls.typed(stored))

    @classmethod
    def typed(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Those stored values that are settings of this class, as their fields' types.

        Raises:
            UserError: One is of another type.
        """
        values, annotations = {}, _checked_annotations(typing.cast(type, cls))
        for name in filter(stored.__contains__, cls._names()):
            try:
                values[name] = json_values.as_type(stored[name], annotations[name])
            except ValueError:
                found, needed = json_values.excerpt(stored[name]), inspect.formatannotation(annotations[name])
                raise UserError(f"the run's stored setting {name} is {found}, and must be of type {needed}") from None
        return values

    def replace(self, **values: Any) -> Self:
        """A copy with `values` changed."""
        return dataclasses.replace(self, **values)

    def with_defaults(self, **values: Any) -> Self:
        """A copy with `values` changed, except those that the user gave or a checkpoint stored."""
        settled = self.given | self.inherited
        return self.replace(**{name: _freeze(value) for name, value in values.items() if name not in settled})

    def inherit(self, stored: Mapping[str, Any], *, same_run: bool = False) -> Self:
        """A copy with the stored value of whatever was not given.

        Args:
            stored: A checkpoint's settings. A fresh run and an original's checkpoint have none.
            same_run: The run is resumed or played, and keeps everything but the flags of one launch. Otherwise a new
                run borrows the weights, and with them only the sticky flags.

        Raises:
            UserError: The resulting settings do not go together.
        """
        defaults, flags, typed = self.defaults(), self.flags(), self.typed(stored)
        carried = {name for name, info in flags.items() if info.sticky}
        if same_run:
            kept = {name for name in defaults if name not in flags or flags[name].is_kept}
            replaced = self.non_default() - self.inherited  # By a script, which leaves no mark in `given`.
            carried |= kept - replaced
        outdated = (self.outdated(stored) if stored else set()) - self.given
        taken = carried.intersection(stored) - self.given - outdated
        values = {name: typed[name] for name in taken}
        values = values if getattr(self, "trust_code", False) else stored_code.marked(values)
        values |= {name: defaults[name] for name in outdated & self.inherited}
        with blaming_stored({name: value for name, value in values.items() if value != defaults[name]}):
            settings = self.replace(inherited=(self.inherited - outdated) | taken, **values)
            settings.check_combination()
        return settings

    def differences(self, other: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The flags, per-task ones aside, that `other` has with another value, as name -> (ours, theirs)."""
        shared = [name for name, info in self.flags().items() if name in other and not info.per_task]
        pairs = {name: (getattr(self, name), _freeze(other[name])) for name in shared}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _freeze(value: Any) -> Any:
    """A value from JSON, with its lists as the tuples that they were."""
    return json_values.as_type(value, Any)


@functools.cache
def _checked_annotations(settings_class: type) -> dict[str, Any]:
    """The types of tfdist's own fields. A user's fields take any value, since nothing holds them to their types."""
    annotations: dict[str, Any] = {}
    for base in reversed(settings_class.__mro__):
        hints = typing.get_type_hints(base) if base.__module__.startswith("tfdist.") else {}
        annotations |= {name: hints.get(name, Any) for name in inspect.get_annotations(base)}
    return annotations


@contextlib.contextmanager
def blaming_stored(inherited: Mapping[str, Any]) -> Iterator[None]:
    """Adds to a `UserError` which of the flags that it names came from a checkpoint, since nobody typed those."""
    try:
        yield
    except UserError as error:
        named = {name: inherited[name] for name in re.findall(r"--(\w+)", str(error)) if name in inherited}
        if not named:
            raise
        stored = shell_flags(named)
        raise UserError(f"{str(error).rstrip('.')}. The checkpoint stores {stored}; a flag overrides that.") from None
