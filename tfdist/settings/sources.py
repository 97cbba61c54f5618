"""Where a run's settings come from, and their one order of precedence: defaults, stored values, then given ones.

This is the only place that knows which flags were given. Other code states its rules, through `fill`, `require`,
`refuse` and `warn`, and gets plain settings back.
"""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Generic, Self, TypeVar

from tfdist.console import log
from tfdist.errors import UserError
from tfdist.settings import stored_code
from tfdist.settings.base import Settings
from tfdist.settings.fields import outlives, shell_flags
from tfdist.settings.flagfiles import flag_line

S = TypeVar("S", bound=Settings)
Other = TypeVar("Other", bound=Settings)


@dataclasses.dataclass(frozen=True)
class Sources(Generic[S]):
    """The values that make up one launch's settings.

    Attributes:
        given: What the user set now: on the command line, through a flagfile or a preset, or from Python.
        stored: What is taken over from a checkpoint. It has none of the given names.
        defaults: The caller's own defaults, such as those of a script's absl flags. They replace the class's.
    """

    settings_class: type[S]
    given: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    stored: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.settings_class.require_known(self.given)

    @classmethod
    def of(cls, config: "Other | Sources[Other]") -> "Sources[Other]":
        """The sources of settings that a program built: whatever differs from its default counts as given."""
        if isinstance(config, Sources):
            return config
        return Sources(type(config), {name: getattr(config, name) for name in config.non_default()})

    def resolve(self) -> S:
        """The settings."""
        return self.settings_class(**{**self.defaults, **self.stored, **self.given}).implied(self)

    def giving(self, **values: Any) -> Self:
        """These sources, as if `values` had been given too."""
        stored = {name: value for name, value in self.stored.items() if name not in values}
        return dataclasses.replace(self, given={**self.given, **values}, stored=stored)

    def preferring(self, defaults: Mapping[str, Any], *, unless: Collection[str] = ()) -> Self:
        """These sources with `defaults` that no later `fill` replaces; or themselves if one of `unless` is set."""
        if self._settled().intersection(unless):
            return self
        return dataclasses.replace(self, defaults={**defaults, **self.defaults})

    def without_stored(self) -> Self:
        """The sources that a new run with this command line would have."""
        return dataclasses.replace(self, stored={})

    def for_class(self, settings_class: type[Other]) -> "Sources[Other]":
        """The same command line for other settings. A flag that those lack is left out."""
        known = settings_class.defaults()
        layers = (self.given, self.stored, self.defaults)
        return Sources(settings_class, *({name: x for name, x in layer.items() if name in known} for layer in layers))

    def over(self, stored: Mapping[str, Any], *, same_run: bool = False) -> Self:
        """These sources, with a checkpoint's settings below the given ones.

        Args:
            stored: A checkpoint's settings. A fresh run and an original's checkpoint have none.
            same_run: The run is resumed or played, and keeps everything but the flags of one launch. Otherwise a new
                run borrows the weights, and with them only the sticky settings.

        Raises:
            UserError: The resulting settings do not go together.
        """
        typed, fields = self.settings_class.typed(stored), dataclasses.fields(self.settings_class)
        if not self.given.get("trust_code"):
            typed = stored_code.marked(typed)

        def kept(same_run: bool) -> dict[str, Any]:
            return {f.name: typed[f.name] for f in fields if f.name in typed and outlives(f, same_run=same_run)}

        resumed = kept(same_run=True)
        changed = {name: value for name, value in self.given.items() if name not in resumed or value != resumed[name]}
        dropped = self.given.keys() | (self.settings_class.outdated(stored, changed) if stored else set())
        taken = {name: value for name, value in {**self.stored, **kept(same_run)}.items() if name not in dropped}
        sources = dataclasses.replace(self, stored=taken)
        with sources.blaming_stored():
            sources.resolve().check_combination()
        return sources

    def fill(self, config: S, /, *, when: str = "", unless: Collection[str] = (), **defaults: Any) -> S:
        """`config` with other defaults, for those settings that are neither given nor stored.

        Args:
            config: The settings so far.
            when: The defaults apply only if this flag is given.
            unless: They do not apply if any of these is given or stored.
            **defaults: By name.
        """
        settled = self._settled()
        if (when and when not in self.given) or settled.intersection(unless):
            return config
        return config.replace(**{name: value for name, value in defaults.items() if name not in settled})

    def require(self, config: S, facts: Mapping[str, Any], origin: str) -> S:
        """`config` with values that cannot be chosen. A given flag that disagrees is refused with "`origin` --flag"."""
        if clashes := {name: x for name, x in facts.items() if name in self.given and getattr(config, name) != x}:
            raise UserError(f"{origin} {shell_flags(clashes)}. Say the same, or leave it out.")
        return config.replace(**facts)

    def refuse(self, names: Collection[str], reason: str) -> None:
        """Raises `UserError`, as "--name `reason`", if any of these flags is given."""
        if refused := sorted(self.given.keys() & set(names)):
            raise UserError(f"--{refused[0]} {reason}")

    def warn(self, message: str, *, unless: Collection[str]) -> None:
        """Warns of a default that may surprise. It says nothing if any flag of `unless` is given or stored."""
        if self._settled().isdisjoint(unless):
            log.warning(message)

    def changes(self, stored: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """What the command line asks to change in a stored run, as name -> (new, old)."""
        return {name: pair for name, pair in self.resolve().differences(stored).items() if name in self.given}

    def passed_on(self) -> dict[str, Any]:
        """The given values, for a command that hands them to others, which then choose their own defaults."""
        return dict(self.given)

    def command_line(self) -> list[str]:
        """The given flags that all tasks share, in a form that is equal for equal command lines."""
        flags = self.settings_class.flags()
        shared = sorted(name for name in self.given if name in flags and not flags[name].per_task)
        return [flag_line(name, self.given[name]) for name in shared]

    def flagfile(self, values: Mapping[str, Any], earlier: Collection[str]) -> tuple[list[str], list[str]]:
        """Divides a run's flags into the lines that run it again, and the lines of those that nobody chose.

        The latter must stay out of a command line, since giving a flag switches off the defaults that `fill` derives.

        Args:
            values: The flags in force.
            earlier: The names that earlier launches chose. A stored value cannot tell that if it equals its default.
        """
        chosen = {*self.given, *self.defaults, *self._inherited(), *(self.stored.keys() & set(earlier))}
        lines = {name: flag_line(name, value) for name, value in values.items()}
        return [lines[name] for name in lines if name in chosen], [lines[name] for name in lines if name not in chosen]

    @contextlib.contextmanager
    def blaming_stored(self) -> Iterator[None]:
        """Adds to a `UserError` which of the flags that it names came from a checkpoint, since nobody typed those."""
        try:
            yield
        except UserError as error:
            inherited = self.stored.keys() & self._inherited()
            named = {name: self.stored[name] for name in re.findall(r"--(\w+)", str(error)) if name in inherited}
            if not named:
                raise
            advice = f"The checkpoint stores {shell_flags(named)}; a flag overrides that."
            raise UserError(f"{str(error).rstrip('.')}. {advice}") from None

    def _settled(self) -> set[str]:
        return {*self.given, *self.stored, *self.defaults}

    def _inherited(self) -> set[str]:
        """The names that have another value than the class's default, although they are not given."""
        declared = self.settings_class.defaults()
        return {name for name, value in {**self.defaults, **self.stored}.items() if value != declared[name]}
