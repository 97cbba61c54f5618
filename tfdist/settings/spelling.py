"""Rewrites a command line into the one form that absl always reads right: `--name=value`.

Beyond absl's spellings this takes any letter case, `-` for `_`, `--no-name`, `--switch False`, `--preset`, and
flagfiles as people paste them from a shell.
"""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from tfdist.errors import UserError
from tfdist.settings import Settings, constants, flagfiles

_BOOLEAN_WORDS = {"true", "false", "t", "f", "1", "0"}
_MAX_FLAGFILES = 100
_MAX_FLAGFILE_BYTES = 4 << 20
_MAX_ARGUMENTS = 20_000
_LONGEST_NAME = 100  # For an unknown name, absl looks for similar ones by recursion over its letters.


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The flags that a command line may hold.

    Attributes:
        settings_class: The command's settings.
        names: The flag that each spelling means.
        switches: The flags that need no value.
        valued_elsewhere: Flags that are unknown here, and are known to take a value.
    """

    settings_class: type[Settings]
    names: Mapping[str, str]
    switches: Collection[str]
    valued_elsewhere: Collection[str] = ()

    def find(self, spelling: str) -> str | None:
        """The flag that was meant."""
        return self.names.get(spelling) or self.names.get(normal(spelling))


@dataclasses.dataclass
class Rewritten:
    """A command line in order, with its flagfiles and presets expanded in place.

    Attributes:
        known: Pairs of a flag's name and its text.
        unknown: The other flags, `--undefok` among them.
        files: The flagfiles and presets that were read.
    """

    known: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    unknown: list[str] = dataclasses.field(default_factory=list)
    positional: list[str] = dataclasses.field(default_factory=list)
    files: list[Path] = dataclasses.field(default_factory=list)


def normal(spelling: str) -> str:
    """A flag's name in lower case, with underscores."""
    return spelling.strip().lower().replace("-", "_")


def rewrite(argv: Sequence[str], vocabulary: Vocabulary, command: str, *, keep_unknown: bool = False) -> Rewritten:
    """Sorts `argv` into flags and positional arguments."""
    queue, result = collections.deque(argv), Rewritten()
    while queue:
        if len(queue) + len(result.known) + len(result.unknown) > _MAX_ARGUMENTS:
            raise UserError(f"the command line and its flagfiles hold more than {_MAX_ARGUMENTS:,} arguments")
        argument = queue.popleft()
        if "\0" in argument:
            raise UserError(f"{argument[:80]!r} holds a NUL character. Save the flagfile as UTF-8.")
        if argument == "--":
            continue
        if not argument.startswith("-"):
            result.positional.append(argument)
            continue
        spelling, equals, value = argument.lstrip("-").partition("=")
        key, text = normal(spelling), value if equals else None
        if not 0 < len(key) <= _LONGEST_NAME:
            raise UserError(f"{argument[:80]!r} is no flag; a flag is written --name=value")
        negated = vocabulary.find(spelling.strip()[2:].lstrip("-_")) if key.startswith("no") else None
        if name := vocabulary.find(spelling):
            if text is None and name in vocabulary.switches:
                text = _boolean_word(queue) or "true"
            result.known.append((name, _value(name, text, queue)))
        elif negated and negated in vocabulary.switches:
            if text is not None:
                raise UserError(f"--{key} takes no value: write --no{negated}, or --{negated}=true or false")
            result.known.append((negated, "false"))
        elif key in ("flagfile", "preset"):
            text = _value(key, text, queue)
            path = flagfiles.find_preset(command, text) if key == "preset" else _path(text)
            _require_few(result.files)
            result.files.append(path)
            if not constants.holds_constants(path):
                queue.extendleft(reversed(flagfiles.read_flagfile(path)))
            elif keep_unknown:  # It describes the model, whose flags are not known yet.
                result.unknown.append(f"--flagfile={path}")
            else:
                queue.extendleft(reversed(constants.read_constants(path, vocabulary.settings_class)))
        elif key == "undefok":
            result.unknown.append(f"--undefok={','.join(map(normal, _value(key, text, queue).split(',')))}")
        else:
            if text is None:
                text = _value(key, text, queue) if key in vocabulary.valued_elsewhere else _boolean_word(queue)
            result.unknown.append(f"--{key}" if text is None else f"--{key}={text}")
    return result


def _path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except (RuntimeError, ValueError):
        raise UserError(f"--flagfile={text}: there is no such home folder") from None


def _require_few(read: Sequence[Path]) -> None:
    """Stops flagfiles that include each other in a circle, or that each include several more."""
    if len(read) >= _MAX_FLAGFILES or sum(path.stat().st_size for path in read) > _MAX_FLAGFILE_BYTES:
        raise UserError(
            f"{read[-1]}: the flagfiles include each other in a circle, or come to more than {_MAX_FLAGFILES} files "
            f"or {_MAX_FLAGFILE_BYTES >> 20} MB"
        )


def _boolean_word(queue: collections.deque[str]) -> str | None:
    return queue.popleft() if queue and queue[0].lower() in _BOOLEAN_WORDS else None


def _value(name: str, text: str | None, queue: collections.deque[str]) -> str:
    if text is not None:
        return text
    if not queue or queue[0].startswith("--"):
        raise UserError(f"--{name} needs a value")
    return queue.popleft()
