"""Numbers as people write them: with a decimal point or comma, and with or without thousands separators."""

import math
import re
from collections.abc import Iterable

# 28,500 and 28.500: a decimal mark or a thousands separator?
AMBIGUOUS = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}")
# A number by its decimal mark.
_WRITTEN_WITH = {
    mark: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}'\u2019\s]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, other in (".,", ",.")
}
_PLAIN = re.compile(r"\d{1,15}(\.(\d{1,2}|\d{4,}))?")
_BLANKS = frozenset(["", "-", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "unknown", "\\n"])


class ExactNumber(str):
    """A number from a format with a grammar, such as JSON. Its point is always a decimal point."""


def is_blank(cell: str) -> bool:
    """Whether a cell is empty, or says that it has no value."""
    return cell.lower() in _BLANKS


def find_decimal_mark(cells: Iterable[str], usual: str | None) -> str | None:
    """A file's decimal mark, if any of its numbers can be read in one way only."""
    texts = {cell for cell in cells if not cell.isdecimal() and not isinstance(cell, ExactNumber)}
    readings = {text: tuple(mark for mark, form in _WRITTEN_WITH.items() if form.fullmatch(text)) for text in texts}
    kinds = set(readings.values())
    marks = [mark for mark in _WRITTEN_WITH if (mark,) in kinds]
    if not marks and not any("," in text for text, reading in readings.items() if reading):
        return usual
    return marks[0] if len(marks) == 1 else None


def is_number(text: str) -> bool:
    """Whether the text is a number with either decimal mark."""
    return any(form.fullmatch(text) for form in _WRITTEN_WITH.values()) and bool(re.match(r"[+-]?[.,]?\d", text))


def parse_number(text: str, file_mark: str | None) -> float:
    """A finite number. `file_mark` decides only where the text alone does not."""
    if _PLAIN.fullmatch(text):
        return float(text)
    if not is_number(text):
        raise ValueError(f"{text!r} is not a number")
    mark: str | None = "." if _WRITTEN_WITH["."].fullmatch(text) else ","
    if AMBIGUOUS.fullmatch(text) and not isinstance(text, ExactNumber):
        mark = file_mark
    if mark is None:
        whole = re.sub("[.,]", "", text)
        raise ValueError(f"{text} could be {whole} or {int(whole) / 1000:g}. Write {whole} or {text}0.")
    number = float(re.sub(rf"[^\deE{mark}+-]", "", text).replace(",", "."))
    if not math.isfinite(number):
        raise ValueError(f"{text} is too large")
    return number
