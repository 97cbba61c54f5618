"""The columns that a reader wants from a file, and an account of all that it leaves out."""

import collections
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from tfdist.tables.numbers import ExactNumber, find_decimal_mark, is_blank, parse_number
from tfdist.tables.records import Records
from tfdist.tables.text import letters

T = TypeVar("T")

# An empty row, a rule such as ---+--- under the header, or the end of a Markdown code block.
_NO_CONTENT = re.compile(r"[-=+:`\s\x1a]*")
_TOTALS = ("total", "totals", "grandtotal", "sum")
_MAX_LISTED_COLUMNS = 20
_LONGEST_CELL = 1000
_MAX_ODD_CELLS = 10_000


def find_columns(header: Sequence[str], usual_names: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """The position of each field's column: the first of its usual names, in `letters`, that the header has."""
    written, columns = list(map(letters, header)), {}
    present = set(written)
    for field, names in usual_names.items():
        if name := next((name for name in names if name in present), None):
            columns[field] = written.index(name)
    return columns


class Table:
    """Cells by field and position. Blank rows, comments and repeated headers are gone.

    Args:
        records: The file.
        columns: Each field's position in the header.
        max_rows: More are refused.
        noun: What a row describes, in the plural.

    Attributes:
        names: Each field's column as the file calls it.
        cells: Each field's cells, without surrounding spaces.
        decimal_mark: The file's, if its numbers tell it.
        is_log: A program has logged the rows, so nobody can mend an odd cell. `parse_column` takes a few as blank.
    """

    def __init__(self, records: Records, columns: Mapping[str, int], max_rows: int, noun: str) -> None:
        header = [name.strip() for name in records.header]
        self.names = {field: header[place] for field, place in columns.items()}
        for name in self.names.values():
            if letters(name) and list(map(letters, header)).count(letters(name)) > 1:
                raise ValueError(f"{records.header_place}, column {name}: the column appears twice")
        self.cells: dict[str, list[str]] = {field: [] for field in columns}
        self.is_log = False
        self._unreadable: list[ValueError] = []
        self._header = header
        self._row_noun, self._noun = records.noun, noun
        self._numbers: list[int] = []
        self._skipped: dict[str, list[int]] = collections.defaultdict(list)
        self._fill(records, columns, max_rows)
        if not self._numbers:
            raise ValueError(f"no {noun}" + (f". Skipped {self.skipped()}." if self._skipped else ""))
        numeric = (cells for field, cells in self.cells.items() if field not in ("id", "model"))
        self.decimal_mark = find_decimal_mark((cell for cells in numeric for cell in cells), records.decimal_mark)

    def _fill(self, records: Records, columns: Mapping[str, int], max_rows: int) -> None:
        width, needed = len(records.header), max(columns.values()) + 1
        targets = [(self.cells[field], place) for field, place in columns.items()]
        # In a file without a header the columns are called 1, 2, 3, which may also be a row.
        repeated_header = None if "".join(records.header).isdecimal() else records.header
        last: list[str] = []
        for number, cells in records.rows:
            if cells is None:
                self._skipped["with too few or too many cells"].append(number)
                continue
            if _NO_CONTENT.fullmatch("".join(cells)) or cells == repeated_header:
                continue
            if records.noun == "row" and cells[0].startswith("#"):
                # #101 in a whole row is an id.
                whole = len(cells) >= needed and any(map(str.strip, cells[1:]))
                if not (columns.get("id") == 0 and whole and re.match(r"#[^\s#]", cells[0])):
                    self._skipped["as comments"].append(number)
                    continue
            if len(cells) > width and any(map(str.strip, cells[width:])):
                raise ValueError(
                    f"row {number}, column {width + 1}: more cells than the header has. A comma inside a number "
                    "needs quotes around it."
                )
            if len(self._numbers) == max_rows:
                raise ValueError(f"more than {max_rows} {self._noun}, which is the limit")
            self._numbers.append(number)
            for target, place in targets:
                cell = cells[place] if place < len(cells) else ""
                target.append(cell if type(cell) is ExactNumber else cell.strip())
            last = cells
        if records.noun == "row" and letters(next(filter(str.strip, last), "")) in _TOTALS:
            self._skipped["as a row of totals"].append(self._numbers.pop())
            for target, _ in targets:
                target.pop()

    def __len__(self) -> int:
        return len(self._numbers)

    def cell(self, field: str, row: int) -> str:
        """One cell, which is empty if the file has no such column."""
        return self.cells[field][row] if field in self.cells else ""

    def error(self, field: str, row: int, problem: object) -> ValueError:
        """A problem with its place."""
        return ValueError(f"{self._row_noun} {self._numbers[row]}, column {self.names.get(field, field)}: {problem}")

    def parse(self, field: str, row: int, parser: Callable[[str], T]) -> T:
        """One cell that must have a value."""
        try:
            if not (cell := self.cell(field, row)):
                raise ValueError("no value")
            if len(cell) > _LONGEST_CELL:
                raise ValueError(f"more than {_LONGEST_CELL:,} characters")
            return parser(cell)
        except (ValueError, OverflowError) as error:
            raise self.error(field, row, error) from None

    def parse_column(self, field: str, rows: Sequence[int], parser: Callable[[str], float]) -> list[float]:
        """Many cells, with NaN for the blank ones."""
        values, errors = [math.nan] * len(rows), []
        for position, row in enumerate(rows):
            try:
                if not is_blank(self.cell(field, row)):
                    values[position] = self.parse(field, row, parser)
            except ValueError as error:
                errors.append(error)
                if not self.is_log or len(errors) > min(len(rows) / 2, _MAX_ODD_CELLS):
                    raise errors[0] from None
        self._unreadable += errors
        return values

    def number(self, cell: str) -> float:
        """A parser for this file's numbers."""
        return parse_number(cell, self.decimal_mark)

    def count(self, cell: str) -> int:
        """A parser for whole numbers from 0 to a million."""
        number = self.number(cell)
        if not (number.is_integer() and 0 <= number <= 10**6):
            raise ValueError(f"{cell} is not a whole number from 0 to a million")
        return int(number)

    def skip(self, rows: Iterable[int], reason: str) -> None:
        """Notes why rows are left out."""
        if numbers := [self._numbers[row] for row in rows]:
            self._skipped[reason] += numbers

    def drop(self, *fields: str) -> None:
        """Notes that columns turned out to be of no use."""
        for field in fields:
            self.names.pop(field, None)
            self.cells.pop(field, None)

    def skipped(self) -> str:
        """How many rows were left out for each reason, and the first of them."""
        return "; ".join(
            f"{len(numbers):,} {reason} ({'first: ' if len(numbers) > 1 else ''}{self._row_noun} {min(numbers)})"
            for reason, numbers in self._skipped.items()
        )

    def report(self, path: str | Path, count: int) -> str:
        """What was read, from which columns, and what was not."""
        noun = self._noun.removesuffix("s") if count == 1 else self._noun
        parts = [f"Read {count:,} {noun} from {path}."]
        renamed = [f"{field}={name}" for field, name in self.names.items() if letters(field) != letters(name)]
        if renamed:
            parts.append(f"Columns: {', '.join(renamed)}.")
        if self._skipped:
            parts.append(f"Skipped {self.skipped()}.")
        if self._unreadable:
            parts.append(f"Unreadable cells count as blank: {len(self._unreadable):,} ({self._unreadable[0]}).")
        if ignored := [name for name in self._header if name and name not in self.names.values()]:
            more = len(ignored) - _MAX_LISTED_COLUMNS
            listed = ", ".join(ignored[:_MAX_LISTED_COLUMNS]) + (f" and {more} more" if more > 0 else "")
            parts.append(f"Ignored columns: {listed}.")
        return " ".join(parts)
