"""The base of every command's settings: a frozen dataclass that checks its values and survives JSON."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from tfdist import json_values
from tfdist.errors import UserError
from tfdist.settings.fields import FlagInfo, flag, suggest


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Plain values, which do not know where they came from. `Sources` makes them of a command line and a checkpoint.

    A field that is no flag holds what the program works out from a checkpoint or an environment. Every value must
    survive JSON, because the chief sends the settings to its workers and stores them in checkpoints.

    Attributes:
        constants_files: The names under which an original kept these settings in its working folder.
    """

    constants_files: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name, info in self.flags().items():
            info.check(name, getattr(self, name))

    def check_combination(self) -> None:
        """Raises `UserError` if values do not go together. It is called once the stored ones are known."""

    def implied(self, sources: Any) -> Self:
        """Fills in, through `sources.fill`, the defaults that choose the run's folder or its cluster.

        Every other default that follows from a flag belongs in the system's `derive`.
        """
        return self

    @classmethod
    def outdated(cls, stored: Mapping[str, Any], changed: Mapping[str, Any]) -> set[str]:
        """The stored settings that go back to their defaults, since they followed from a flag that is `changed`."""
        return set()

    @classmethod
    def from_constants(cls, constants: dict[str, Any]) -> dict[str, Any]:
        """Translates an original's constants, named in lower case, wherever the flags mean something else."""
        return constants

    @classmethod
    def flags(cls) -> dict[str, FlagInfo]:
        """The fields that are flags, by name."""
        return {field.name: field.metadata["flag"] for field in dataclasses.fields(cls) if "flag" in field.metadata}

    @classmethod
    def spellings(cls) -> dict[str, str]:
        """The flag that each name or alias means."""
        return {spelling: name for name, info in cls.flags().items() for spelling in (name, *info.aliases)}

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Every default by name. A field that must be given has `dataclasses.MISSING`."""
        return {
            field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            for field in dataclasses.fields(cls)
        }

    def non_default(self) -> set[str]:
        """The names whose values are not their defaults."""
        return {name for name, default in self.defaults().items() if getattr(self, name) != default}

    @classmethod
    def of(cls, **values: Any) -> Self:
        """The constructor, for keywords that a user typed: an unknown one raises `UserError`."""
        cls.require_known(values)
        return cls(**values)

    @classmethod
    def require_known(cls, names: Iterable[str]) -> None:
        """Raises `UserError` for a name that is no setting."""
        known = cls.defaults()
        for name in names:
            if name not in known:
                raise UserError(f"unknown setting {name!r}.{suggest(name, known)}")

    def replace(self, **values: Any) -> Self:
        """A copy with `values` changed."""
        return dataclasses.replace(self, **values)

    def as_dict(self) -> dict[str, Any]:
        """Every value by name, ready for JSON."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Inverts `as_dict` after a trip through JSON. Settings that are newer than `stored` take their defaults."""
        return cls(**cls.typed(stored))

    @classmethod
    def typed(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Those stored values that are settings of this class, as their fields' types.

        Raises:
            UserError: One is of another type.
        """
        values, annotations = {}, _checked_annotations(typing.cast(type, cls))
        for name in (field.name for field in dataclasses.fields(cls) if field.name in stored):
            try:
                values[name] = json_values.as_type(stored[name], annotations[name])
            except ValueError:
                found, needed = json_values.excerpt(stored[name]), inspect.formatannotation(annotations[name])
                raise UserError(f"the run's stored setting {name} is {found}, and must be of type {needed}") from None
        return values

    def differences(self, other: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The flags, per-task ones aside, that `other` has with another value, as name -> (ours, theirs)."""
        shared = [name for name, info in self.flags().items() if name in other and not info.per_task]
        pairs = {name: (getattr(self, name), json_values.as_type(other[name], Any)) for name in shared}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


@functools.cache
def _checked_annotations(settings_class: type) -> dict[str, Any]:
    """The types of tfdist's own fields. A user's fields take any value, since nothing holds them to their types."""
    annotations: dict[str, Any] = {}
    for base in reversed(settings_class.__mro__):
        hints = typing.get_type_hints(base) if base.__module__.startswith("tfdist.") else {}
        annotations |= {name: hints.get(name, Any) for name in inspect.get_annotations(base)}
    return annotations


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadingSettings(Settings):
    """The flags of every command that reads a checkpoint. They describe one reading, so a resume does not keep them."""

    rename: tuple[str, ...] = flag(
        (), "OLD=NEW,...: read the checkpoint's variables whose names begin with OLD as NEW.", per_task=True
    )
    ignore_unused: bool = flag(False, "Go on although the network leaves weights of the checkpoint out.", per_task=True)
    trust_code: bool = flag(
        False, "Import the modules that the checkpoint names, although you have not trained with them.", per_task=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.rename, str) and (wrong := [pair for pair in self.rename if pair.count("=") != 1]):
            raise UserError(f"--rename={wrong[0]}: write OLD=NEW, and commas between several")
