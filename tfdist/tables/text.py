"""A user's file as text, and the names in it."""

import contextlib
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tfdist.errors import UserError


@contextlib.contextmanager
def reading(path: str | Path, max_megabytes: int) -> Iterator[str]:
    """Gives a UTF-8 file's text, with newlines for all line ends, and reports a `ValueError` as the file's fault."""
    limit = max_megabytes * 2**20
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            # In pieces, because one read reserves memory for as much as it asks for.
            text = "".join(file.read(2**20) for _ in range(max_megabytes + 1))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(
            f"{path} is not UTF-8 text. Unpack it if it is compressed; from a spreadsheet, save it as CSV UTF-8."
        ) from None
    except (ValueError, RuntimeError) as error:  # The name is no path, or starts with ~ and an unknown user.
        raise UserError(f"cannot read {path}: {error}") from None
    if len(text) > limit:
        raise UserError(f"{path} is larger than the limit of {max_megabytes} MB.")
    if "\0" in text:  # pandas would silently end a cell there.
        raise UserError(f"{path} is not UTF-8 text: it holds NUL bytes. From a spreadsheet, save it as CSV UTF-8.")
    if not text or text.isspace():
        raise UserError(f"{path} is empty.")
    try:
        yield text
    except (ValueError, RecursionError) as error:
        problem = str(error)  # It may quote a cell or a header of any length.
        problem = problem if len(problem) <= 1000 else f"{problem[:600]} ... {problem[-300:]}"
        raise UserError(f"{path}: {problem}") from None


def lines(text: str) -> Iterator[str]:
    """The lines with their ends, one at a time."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def letters(name: str) -> str:
    """What is left of a name when letter case, spaces and punctuation do not count."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).lower()))


def find_columns(header: Sequence[str], usual_names: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """The position of each field's column: the first of its usual names, in `letters`, that the header has."""
    written, columns = list(map(letters, header)), {}
    present = set(written)
    for field, names in usual_names.items():
        if name := next((name for name in names if name in present), None):
            columns[field] = written.index(name)
    return columns


def natural_order(name: str) -> list[tuple[int, str]]:
    """Sorts 2 before 10, and job2 before job10."""
    return [(int(part) if part.isdecimal() else -1, part) for part in re.split(r"(\d+)", name)]
