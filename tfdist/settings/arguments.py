"""From a command line to `Settings`, through one absl `FlagValues` per command."""

import collections
import dataclasses
import textwrap
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from absl import flags

from tfdist.console import say
from tfdist.errors import UserError
from tfdist.settings import Settings, flagfiles, suggest

S = TypeVar("S", bound=Settings)

_BOOLEAN_WORDS = {"true", "false", "t", "f", "1", "0"}
# Every absl program has these, so old scripts pass them.
_ABSL_SWITCHES = {"logtostderr", "alsologtostderr", "showprefixforinfo"}
_ABSL_OPTIONS = {"verbosity", "v", "stderrthreshold", "log_dir"}
_MAX_FLAGFILES = 100


class _ValueParser(flags.ArgumentParser[Any]):
    """Parses the text of a flag as its field's annotation says."""

    def __init__(self, annotation: Any) -> None:
        options = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
        self.optional = types.NoneType in options
        self.many = typing.get_origin(options[0]) is tuple
        self.kind = typing.get_args(options[0])[0] if self.many else options[0]

    def parse(self, argument: Any) -> Any:
        if not isinstance(argument, str):
            return argument
        if self.optional and argument in ("", "None"):
            return None
        if self.many:
            return tuple(self._one(item.strip()) for item in argument.split(",") if item.strip())
        return self._one(argument)

    def _one(self, text: str) -> Any:
        if self.kind is bool:
            return flags.BooleanParser().parse(text)
        if self.kind is int and not text.lstrip("+-").isdigit():  # A budget is often typed as 1e6.
            if not float(text).is_integer():
                raise ValueError(text)
            return int(float(text))
        return self.kind(text)

    def flag_type(self) -> str:
        word = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}[self.kind]
        return f"a comma-separated list, each item {word}" if self.many else word


@dataclasses.dataclass
class Parsed(Generic[S]):
    """A command line, taken apart."""

    settings: S
    positional: list[str]
    unknown: list[str]


def parse(settings_class: type[S], argv: Sequence[str], command: str, *, keep_unknown: bool = False) -> Parsed[S]:
    """Parses `argv`, expanding `--flagfile` and `--preset` in place so that later flags win."""
    values, positional, unknown = _CommandLine(settings_class, command).read(argv, keep_unknown)
    for name, info in settings_class.flags().items():
        if info.inert and name in values:
            say(f"--{name} is accepted for old scripts and has no effect.")
    return Parsed(settings_class.of(**values), positional, unknown)


def parse_values(settings_class: type[Settings], argv: Sequence[str], command: str) -> dict[str, Any]:
    """The values of the flags in `argv`, without the defaults."""
    return _CommandLine(settings_class, command).read(argv, keep_unknown=False)[0]


class _CommandLine:
    def __init__(self, settings_class: type[Settings], command: str) -> None:
        self._command = command
        self._values = flags.FlagValues()
        self._names: dict[str, str] = {}
        self._choices = {name: info.choices for name, info in settings_class.flags().items()}
        self._files_read = 0
        annotations = typing.get_type_hints(settings_class)
        for name, info in settings_class.flags().items():
            flags.DEFINE(_ValueParser(annotations[name]), name, None, info.help, flag_values=self._values)
            self._names.update(dict.fromkeys(map(_normal, (name, *info.aliases)), name))

    def read(self, argv: Sequence[str], keep_unknown: bool) -> tuple[dict[str, Any], list[str], list[str]]:
        queue = collections.deque(argv)
        positional: list[str] = []
        unknown: list[str] = []
        undefok: set[str] = set()
        while queue:
            argument = queue.popleft()
            if argument == "--":
                continue
            if not argument.startswith("-"):
                positional.append(argument)
                continue
            spelling, equals, value = argument.lstrip("-").partition("=")
            key, text = _normal(spelling), value if equals else None
            if key in self._names:
                self._set(self._names[key], text, queue)
            elif key.startswith("no") and text is None and self._is_switch(key[2:].lstrip("_")):
                self._set(self._names[key[2:].lstrip("_")], "false", queue)
            elif key in ("flagfile", "preset"):
                queue.extendleft(reversed(self._expand(key, _value(key, text, queue))))
            elif key == "undefok":
                undefok.update(map(_normal, _value(key, text, queue).split(",")))
            elif key in _ABSL_OPTIONS:
                _value(key, text, queue)
            elif key.removeprefix("no") not in _ABSL_SWITCHES:
                unknown.append(argument)
        unknown = [item for item in unknown if _normal(item.lstrip("-").partition("=")[0]) not in undefok]
        if unknown and not keep_unknown:
            spelling = unknown[0].lstrip("-").partition("=")[0]
            hint = suggest(_normal(spelling), [*self._names, "preset", "flagfile"], "--")
            raise UserError(f"{self._command} has no flag --{spelling}.{hint} --help lists them all.")
        values = {name: self._values[name].value for name in self._values if self._values[name].present}
        return values, positional, unknown

    def _is_switch(self, key: str) -> bool:
        return key in self._names and typing.cast(_ValueParser, self._values[self._names[key]].parser).kind is bool

    def _set(self, name: str, text: str | None, queue: collections.deque[str]) -> None:
        if text is None and self._is_switch(_normal(name)):
            text = queue.popleft() if queue and queue[0].lower() in _BOOLEAN_WORDS else "true"
        text = _value(name, text, queue)
        text = next((choice for choice in self._choices[name] if choice.lower() == text.lower()), text)
        try:
            self._values[name].parse(text)
        except flags.IllegalFlagValueError:
            raise UserError(f"--{name}={text}: must be {self._values[name].parser.flag_type()}") from None

    def _expand(self, key: str, value: str) -> list[str]:
        self._files_read += 1
        if self._files_read > _MAX_FLAGFILES:
            raise UserError(f"--{key}={value}: the flagfiles include each other in a circle")
        path = flagfiles.find_preset(self._command, value) if key == "preset" else Path(value).expanduser()
        return flagfiles.read_flagfile(path)


def _normal(spelling: str) -> str:
    return spelling.strip().lower().replace("-", "_")


def _value(name: str, text: str | None, queue: collections.deque[str]) -> str:
    if text is not None:
        return text
    if not queue or queue[0].startswith("--"):
        raise UserError(f"--{name} needs a value")
    return queue.popleft()


def describe_flags(settings_class: type[Settings]) -> list[tuple[str, str]]:
    """Each flag with its default, and its help. A command's own flags come before those that it inherits."""
    depth = {
        name: index
        for index, base in reversed(list(enumerate(settings_class.__mro__)))
        for name in vars(base).get("__annotations__", ())
    }
    defaults = {field.name: field.default for field in dataclasses.fields(settings_class)}
    rows = []
    for name, info in sorted(settings_class.flags().items(), key=lambda item: depth[item[0]]):
        text = info.help
        if info.choices:
            text += f" One of {', '.join(info.choices)}."
        if info.aliases:
            text += f" Also spelt {', '.join(f'--{alias}' for alias in info.aliases)}."
        if info.inert and "no effect" not in text.lower():
            text += " Accepted, with no effect."
        rows.append((flagfiles.flag_line(name, defaults[name]), text))
    return rows


def help_text(settings_class: type[Settings], command: str, usage: str, summary: str) -> str:
    """What `--help` prints."""
    rows = [("--flagfile=FILE", "Read flags from a file, one a line. Later flags win.")]
    if presets := flagfiles.presets(command):
        rows.insert(0, ("--preset=NAME", f"Read a shipped flagfile: {', '.join(presets)}. Later flags win."))
    lines = [f"usage: {usage}", "", summary, ""]
    for flag, text in rows + describe_flags(settings_class):
        lines += [f"  {flag}", textwrap.fill(text, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)]
    return "\n".join(lines)
