"""Splitting a file into a header and rows of cells: delimited or fixed-width text, JSON, or JSON lines."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tfdist.tables.numbers import ExactNumber
from tfdist.tables.text import letters, lines

_DELIMITERS = ",;\t| "
_MAX_TITLE_ROWS = 100
_MAX_COLUMNS = 1000

Rows = Iterator[tuple[int, list[str]]]
# None stands for a row whose cells cannot be told apart.
UncertainRows = Iterator[tuple[int, list[str] | None]]
# From a candidate for the header to the needed columns that it lacks.
Missing = Callable[[Sequence[str]], list[str]]


class Records(NamedTuple):
    """A file's cells.

    Attributes:
        header: The columns' names.
        header_place: Where it is, for messages.
        rows: Each row's number and cells.
        noun: What messages call a row.
        decimal_mark: The one that the format suggests, if any.
    """

    header: list[str]
    header_place: str
    rows: UncertainRows
    noun: str = "row"
    decimal_mark: str | None = "."


class NoHeaderError(ValueError):
    """No row names all the columns that are needed. `header` is the one that came closest."""

    def __init__(self, place: str, header: Sequence[str], missing: Sequence[str]) -> None:
        super().__init__(f"{place} has no column {', '.join(missing)}.")
        self.header = header
        self.missing = missing


def is_json(text: str) -> bool:
    """Whether the text starts as a JSON object, or a list of them, does, if only after a comment or a code fence."""
    return bool(re.match(r"(?:(?://|```).*\n)*\s*(\{\s*[\"}]|\[\s*[{\[\]])", text))


def find_records(text: str, missing: Missing) -> Records:
    """The records of JSON or of a table with a header."""
    return json_records(json_entries(text), missing) if is_json(text) else _table_records(text, missing)


def json_entries(text: str) -> list[dict[str, Any]]:
    """The objects of a list, of a list inside an object, or of JSON lines."""
    decoder = json.JSONDecoder(parse_float=ExactNumber, parse_int=ExactNumber)
    visible, documents, end = re.compile(r"\S"), [], 0
    while start := visible.search(text, end):
        try:
            document, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"not valid JSON, which allows no comments or trailing commas. {error}") from None
        except RecursionError:
            raise ValueError("the JSON is nested too deeply for a list of records") from None
        documents.append(document)
    entries = documents
    if len(documents) == 1 and isinstance(document, list):
        entries = document
    elif len(documents) == 1:
        lists = {letters(key): value for key, value in document.items() if isinstance(value, list)}
        tables = [value for value in lists.values() if value and isinstance(value[0], dict)]
        entries = lists.get("jobs", tables[0] if len(tables) == 1 else documents)
    for number, entry in enumerate(entries, start=1):
        if not isinstance(entry, dict):
            raise ValueError(f"entry {number} is not an object")
    return entries


def json_records(entries: Sequence[dict[str, Any]], missing: Missing) -> Records:
    """One column for each key, however the entries spell it."""
    names = {key: letters(key) for key in dict.fromkeys(key for entry in entries for key in entry)}
    spellings: dict[str, str] = {}
    for key, name in names.items():
        spellings.setdefault(name, key)
    header = list(spellings.values())
    if not entries:
        raise ValueError("the list is empty")
    if len(header) > _MAX_COLUMNS:
        raise ValueError(f"the entries have {len(header):,} different keys; the limit is {_MAX_COLUMNS:,}.")
    if absent := missing(header):
        raise NoHeaderError("the list", header, absent)
    places = {name: place for place, name in enumerate(spellings)}

    def rows() -> Rows:
        for number, entry in enumerate(entries, start=1):
            if len({names[key] for key in entry}) < len(entry):
                raise ValueError(f"entry {number}: a key appears twice")
            cells = [""] * len(header)
            for key, value in entry.items():
                cells[places[names[key]]] = _cell(value)
            yield number, cells

    return Records(header, "the list", rows(), "entry", None)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else str(value)


def _table_records(text: str, missing: Missing) -> Records:
    closest = NoHeaderError("row 1", [], missing([]))
    for delimiter in _DELIMITERS:
        rows = _delimited_rows(text, delimiter)
        for number, header in _first_rows(rows):
            if not (absent := missing(header)):
                if delimiter == " " and (fixed := _fixed_width_records(text, number)) and not missing(fixed.header):
                    return fixed
                rows = _with_closed_quotes(rows, delimiter, len(header))
                return Records(header, f"row {number}", rows, "row", "." if delimiter == "," else None)
            if len(absent) < len(closest.missing) or not closest.header:
                closest = NoHeaderError(f"row {number}", header, absent)
    raise closest


def headerless_records(text: str, width: int) -> Records:
    """A table of at least `width` columns, which are called 1, 2, 3 and so on."""
    for delimiter in "\t;|, ":
        first = next((cells for _, cells in _first_rows(_delimited_rows(text, delimiter)) if len(cells) >= width), None)
        if first:
            rows = _with_closed_quotes(_delimited_rows(text, delimiter), delimiter, len(first))
            header = [str(number) for number in range(1, len(first) + 1)]
            return Records(header, "row 1", rows, "row", "." if delimiter == "," else None)
    raise ValueError(f"no row has {width} columns")


def _delimited_rows(text: str, delimiter: str) -> Rows:
    number = 0
    try:
        for number, cells in enumerate(csv.reader(lines(text), delimiter=delimiter, skipinitialspace=True), start=1):
            yield number, cells
    except csv.Error as error:
        raise ValueError(f"row {number + 1}: {error}. Is a quote never closed?") from None


def _first_rows(rows: Rows) -> Rows:
    """The rows that may be the header. With the wrong delimiter, they may well be malformed."""
    try:
        yield from itertools.islice(rows, _MAX_TITLE_ROWS)
    except ValueError:
        return


def _with_closed_quotes(rows: Rows, delimiter: str, width: int) -> Rows:
    """A cell may have several lines, but not lines that look like rows: then a stray quote has swallowed them."""
    for number, cells in rows:
        if "\n" in "".join(cells):
            for column, cell in enumerate(cells, start=1):
                if any(line.count(delimiter) >= max(width - 2, 2) for line in cell.split("\n")[1:]):
                    raise ValueError(f"row {number}, column {column}: a quote opens here and is not closed in its row")
        yield number, cells


def _fixed_width_records(text: str, header_row: int) -> Records | None:
    """A table whose columns are marked by runs of dashes under the header, as sacct prints it. Cells may be empty."""
    numbered: Iterable[tuple[int, str]] = itertools.islice(enumerate(lines(text), start=1), header_row - 1, None)
    numbered = ((number, line) for number, line in numbered if line.strip())
    top = [line for _, line in itertools.islice(numbered, 2)]
    if len(top) < 2 or not re.fullmatch(r"[- ]+\n?", top[1]):
        return None
    starts = [0, *(dashes.start() for dashes in re.finditer("-+", top[1]))][2:]
    spans = list(map(slice, [0, *starts], [*starts, None]))
    if len(spans) > _MAX_COLUMNS:
        return None

    def cells(line: str) -> list[str]:
        data = line.encode()
        if len(line) < len(data) == len(top[1]):  # sacct pads a name such as "Müller" by its bytes.
            return [data[span].decode(errors="replace") for span in spans]
        return [line[span] for span in spans if span.start < len(line)]

    rows = ((number, cells(line)) for number, line in numbered)
    return Records([top[0][span].strip() for span in spans], f"row {header_row}", rows)
