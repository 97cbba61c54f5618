"""A file's header and its rows of cells, from delimited text, JSON or JSON lines. Every cell stays text."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd

from tfdist.tables.text import letters, lines

# 28,500 and 28.500 may each hold a decimal mark or a thousands separator.
AMBIGUOUS_NUMBER = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}")
MAX_COLUMNS = 1000
_MAX_LINES, _MAX_CELLS = 5_000_000, 100_000_000
_MAX_TITLE_ROWS = 100
# So many cells past the header's last are read too, to notice a row that decimal commas have lengthened.
_SPARE_COLUMNS = 4

# Each row's number and cells. None stands for a row whose cells cannot be told apart.
Rows = Iterable[tuple[int, list[str] | None]]
# Takes a candidate for the header, and gives the needed columns that it lacks.
Missing = Callable[[Sequence[str]], list[str]]


class Records(NamedTuple):
    """A file's cells.

    Attributes:
        header: The columns' names.
        header_place: Where it is, for messages.
        cells: A column for each name and perhaps more, indexed by the rows' numbers in the file.
        noun: What messages call a row.
        decimal_mark: The one that the format suggests, if any.
        unsplit: The numbers of the rows whose cells cannot be told apart.
    """

    header: list[str]
    header_place: str
    cells: pd.DataFrame
    noun: str = "row"
    decimal_mark: str | None = "."
    unsplit: Sequence[int] = ()


class NoHeaderError(ValueError):
    """No row names all the columns that are needed. `header` is the one that came closest."""

    def __init__(self, place: str, header: Sequence[str], missing: Sequence[str]) -> None:
        super().__init__(f"{place} has no column {', '.join(missing)}.")
        self.header = header
        self.missing = missing


def require_size(rows: int, width: int) -> None:
    """Refuses a file before it is split, because short and empty rows are filled up to the full width."""
    if rows > _MAX_LINES or rows * width > _MAX_CELLS:
        limits = f"{_MAX_LINES:,} lines and {_MAX_CELLS:,} cells"
        raise ValueError(f"{rows:,} lines of {width:,} columns; the limits are {limits}.")


def records_of(header: list[str], header_place: str, rows: Rows, noun: str = "row") -> Records:
    """The records of a format that splits its own rows."""
    found = dict(rows)
    whole = {number: cells for number, cells in found.items() if cells is not None}
    cells = pd.DataFrame(list(whole.values()), index=list(whole), columns=range(len(header)), dtype=object)
    return Records(header, header_place, cells, noun, unsplit=sorted(found.keys() - whole.keys()))


def find_records(text: str, missing: Missing) -> Records:
    """The records of JSON or of a table. The delimiter is the one under which an early row names the needed columns."""
    if is_json(text):
        return json_records(json_entries(text), missing)
    closest = NoHeaderError("row 1", [], missing([]))
    for delimiter in ",;\t| ":
        for number, header, lines_read in _first_rows(text, delimiter):
            if not (absent := missing(header)):
                return _delimited_records(text, delimiter, header, number, lines_read)
            if len(absent) < len(closest.missing) or not closest.header:
                closest = NoHeaderError(f"row {number}", header, absent)
    raise closest


def headerless_records(text: str, width: int) -> Records:
    """A table of at least `width` columns, which are called 1, 2, 3 and so on."""
    for delimiter in "\t;|, ":
        for _, cells, _ in _first_rows(text, delimiter):
            if len(cells) >= width:
                return _delimited_records(text, delimiter, [str(place + 1) for place in range(len(cells))], 0, 0)
    raise ValueError(f"no row has {width} columns")


def _first_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str], int]]:
    """The number and the cells of each row that may be the header, and how many lines have been read with it."""
    reader = csv.reader(lines(text), delimiter=delimiter, skipinitialspace=True)
    with contextlib.suppress(csv.Error):  # With the wrong delimiter, the rows may well be malformed.
        for number, cells in enumerate(itertools.islice(reader, _MAX_TITLE_ROWS), start=1):
            yield number, cells[:MAX_COLUMNS], reader.line_num


def _delimited_records(text: str, delimiter: str, header: list[str], header_row: int, header_lines: int) -> Records:
    places = range(len(header) + _SPARE_COLUMNS)
    require_size(text.count("\n"), len(header))
    # The added first line fixes the width. The added last line is a row of its own, unless it closes a stray quote.
    body = [delimiter.join(map(str, places)), *text.split("\n", header_lines)[header_lines:], '-"']
    cells = pd.read_csv(
        io.BytesIO("\n".join(body).encode()),
        sep=delimiter,
        usecols=places,
        index_col=False,
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    cells.index += header_row + 1
    _refuse_open_quotes(cells, delimiter, len(header))
    return Records(header, f"row {header_row or 1}", cells[:-1], "row", "." if delimiter == "," else None)


def _refuse_open_quotes(cells: pd.DataFrame, delimiter: str, width: int) -> None:
    """A cell may have several lines, but not lines that look like rows: then a stray quote has swallowed them."""
    for number, row in zip(cells.index, cells.to_numpy().tolist(), strict=True):
        for column, cell in enumerate(row if "\n" in "".join(row) else [], start=1):
            has_rows = any(line.count(delimiter) >= max(width - 2, 2) for line in cell.split("\n")[1:])
            if has_rows or (number == cells.index[-1] and cell.endswith("\n-")):
                raise ValueError(f"row {number}, column {column}: a quote opens here and is not closed in its row")


def is_json(text: str) -> bool:
    """Whether the text starts as a JSON object, or a list of them, does, if only after a comment or a code fence."""
    return bool(re.match(r"(?:(?://|```).*\n)*\s*(\{\s*[\"}]|\[\s*[{\[\]])", text))


def json_entries(text: str) -> list[dict[str, Any]]:
    """The objects of a list, of a list inside an object, or of JSON lines. Numbers keep the text that they have."""
    decoder = json.JSONDecoder(parse_float=_unambiguous, parse_int=str)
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


def _unambiguous(number: str) -> str:
    """JSON's point is always a decimal point, and a fourth digit after it says so to `Table`."""
    return f"{number}0" if AMBIGUOUS_NUMBER.fullmatch(number) else number


def json_records(entries: Sequence[dict[str, Any]], missing: Missing) -> Records:
    """One column for each key, however the entries spell it."""
    names = {key: letters(key) for key in dict.fromkeys(key for entry in entries for key in entry)}
    spellings: dict[str, str] = {}
    for key, name in names.items():
        spellings.setdefault(name, key)
    header = list(spellings.values())
    if not entries:
        raise ValueError("the list is empty")
    if len(header) > MAX_COLUMNS:
        raise ValueError(f"the entries have {len(header):,} different keys; the limit is {MAX_COLUMNS:,}.")
    if absent := missing(header):
        raise NoHeaderError("the list", header, absent)
    require_size(len(entries), len(header))
    rows = [{names[key]: "" if value is None else str(value) for key, value in entry.items()} for entry in entries]
    for number, (row, entry) in enumerate(zip(rows, entries, strict=True), start=1):
        if len(row) < len(entry):
            raise ValueError(f"entry {number}: a key appears twice")
    cells = pd.DataFrame(rows, index=range(1, len(rows) + 1), columns=list(spellings), dtype=object)
    return Records(header, "the list", cells.fillna(""), "entry", None)
