"""Flagfiles, and the presets that ship as flagfiles."""

import codecs
import re
from pathlib import Path

from tfdist.errors import UserError
from tfdist.settings.fields import flag_text, suggest

_MAX_BYTES = 1 << 20
_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
# A flag, then its value: quoted, or up to a comment or the next flag on the line.
_FLAG = re.compile(
    r"""(?P<name>--?[A-Za-z][\w-]*)
        (?: (?:\s*=|\s+(?![\s\#]|--[A-Za-z]))
            (?P<value>\s*"[^"]*"|\s*'[^']*'|.*?) )?
        (?:\s+\#.*|\s+(?=--[A-Za-z])|$)""",
    re.VERBOSE,
)


def presets(command: str) -> dict[str, Path]:
    """The presets of a command, by name."""
    package = Path(__file__).parents[1]
    root = package / "presets" if (package / "presets").is_dir() else package.parent / "flags"
    return {path.stem: path for path in sorted((root / command).glob("*.txt"))}


def find_preset(command: str, name: str) -> Path:
    """The flagfile behind `--preset=name`."""
    known = presets(command)
    if (path := known.get(name.lower().removesuffix(".txt"))) is None:
        raise UserError(f"--preset={name}: {command} has {', '.join(known) or 'no presets'}.{suggest(name, known)}")
    return path


def read_flagfile(path: Path) -> list[str]:
    """The arguments in a flagfile, each as `--name` or `--name=value`.

    Beyond absl's format this takes what people paste from a shell: quotes, a space in place of `=`, several flags on a
    line, trailing comments and continuation backslashes.
    """
    arguments = []
    for number, line in enumerate(_read_text(path).splitlines(), start=1):
        rest = re.sub(r"\s+\\$", "", line.strip())
        if rest.startswith(("#", "//")):
            continue
        while rest:
            if not (match := _FLAG.match(rest)):
                raise UserError(f"{path}, line {number}: expected --name=value, found {line.strip()[:80]!r}")
            name, value = match["name"], match["value"]
            arguments.append(name if value is None else f"{name}={_unquote(value.strip())}")
            rest = rest[match.end() :]
    return arguments


def flag_line(name: str, value: object) -> str:
    """The line that `read_flagfile` turns back into this value."""
    text = flag_text(value)
    if re.search(r"""\s|^["']""", text):
        text = f"'{text}'" if '"' in text else f'"{text}"'
    return f"--{name}={text}"


def _unquote(value: str) -> str:
    return value[1:-1] if len(value) > 1 and _QUOTES.get(value[0]) == value[-1] else value


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the flagfile {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise UserError(f"{path} is not a flagfile: it is larger than {_MAX_BYTES >> 20} MB")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig").replace("\xa0", " ")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
