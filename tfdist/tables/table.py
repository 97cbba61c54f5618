"""The columns that a reader wants from a file, their numbers, and an account of all that is left out."""

import collections
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tfdist.tables.records import AMBIGUOUS_NUMBER, NoHeaderError, Records, find_records
from tfdist.tables.text import find_columns, letters

BLANKS = frozenset(["", "-", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "unknown", "\\n"])
# An empty row, a rule such as ---+--- under the header, or the end of a Markdown code block.
_NO_CONTENT = re.compile(r"[-=+:`\s\x1a]*")
_TOTALS = ("total", "totals", "grandtotal", "sum")
# How a number looks under each decimal mark. pandas would drop a thousands separator anywhere, and read 1,5 as 15.
_WRITTEN_WITH = {
    mark: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}'\u2019\s]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, other in (".,", ",.")
}
# East Asian keyboards type digits and marks in these wide forms.
_FULL_WIDTH = {ord(character) + 0xFEE0: character for character in "0123456789.,"}
_MAX_LISTED_COLUMNS = 20
_LONGEST_CELL = 1000
_MAX_ODD_CELLS = 10_000

# Gives the number that a cell such as 1h or gpu:2 stands for, or None if the cell is in no such form.
SpecialForm = Callable[[str], float | None]


def is_blank(cells: pd.Series) -> pd.Series:
    """Which cells are empty, or say that they have no value."""
    return cells.str.lower().isin(BLANKS)


class Table:
    """The rows that are still in, indexed by their numbers in the file. `table[field]` is a column of text.

    Args:
        records: The file.
        columns: Each field's position in the header.
        max_rows: More are refused.
        noun: What a row describes, in the plural.

    Attributes:
        names: Each field's column as the file calls it.
        values: Where a reader keeps what it has made of the cells, so that `skip` drops those rows too.
        is_log: A program has logged the rows, so nobody can mend an odd cell. A few of those count as blank.
    """

    def __init__(self, records: Records, columns: Mapping[str, int], max_rows: int, noun: str) -> None:
        self._header = [name.strip() for name in records.header]
        self.names = {field: self._header[place] for field, place in columns.items()}
        for name in self.names.values():
            if letters(name) and list(map(letters, self._header)).count(letters(name)) > 1:
                raise ValueError(f"{records.header_place}, column {name}: the column appears twice")
        self.is_log = False
        self._row_noun, self._noun = records.noun, noun
        self._unreadable: list[tuple[int, ValueError]] = []
        self._skipped = collections.defaultdict(list, {"with too few or too many cells": list(records.unsplit)})

        rows = self._rows_with_data(records, has_ids=columns.get("id") == 0)
        if len(rows) > max_rows:
            raise ValueError(f"more than {max_rows} {noun}, which is the limit")
        self._cells = {field: rows.iloc[:, place].str.strip().rename(field) for field, place in columns.items()}
        self.values = pd.DataFrame(index=rows.index)
        self._require_rows()
        numeric = (cells.unique() for field, cells in self._cells.items() if field not in ("id", "model"))
        self._decimal_mark = _decimal_mark((cell for cells in numeric for cell in cells), records.decimal_mark)

    def _rows_with_data(self, records: Records, has_ids: bool) -> pd.DataFrame:
        """Leaves out empty rows, repeated headers, comments, and a last row of totals."""
        width, is_table = len(records.header), records.noun == "row"
        # In a file without a header the columns are called 1, 2, 3, which may also be a row.
        repeated_header = None if "".join(records.header).isdecimal() else records.header
        kept, last = [], []
        for number, cells in zip(records.cells.index, records.cells.to_numpy().tolist(), strict=True):
            if _NO_CONTENT.fullmatch("".join(cells)) or cells[:width] == repeated_header:
                continue
            if is_table and cells[0].startswith("#") and not (has_ids and _is_row_with_id(cells)):
                self._skipped["as comments"].append(number)
                continue
            if "".join(cells[width:]).strip():
                raise ValueError(
                    f"row {number}, column {width + 1}: more cells than the header has. A comma inside a number "
                    "needs quotes around it."
                )
            kept.append(number)
            last = cells
        if is_table and letters(next(filter(str.strip, last), "")) in _TOTALS:
            self._skipped["as a row of totals"].append(kept.pop())
        return records.cells.loc[kept]

    def __getitem__(self, field: str) -> pd.Series:
        """The cells without surrounding spaces. They are empty if the file has no such column."""
        if field not in self.names:
            return pd.Series("", self.values.index, dtype=object, name=field)
        cells = self._cells[field]
        return cells if len(cells) == len(self.values) else cells.loc[self.values.index]

    def error(self, field: str, row: int, problem: object) -> ValueError:
        """A problem with its place."""
        return ValueError(f"{self._row_noun} {row}, column {self.names.get(field, field)}: {problem}")

    def refuse(self, which: pd.Series, field: str, problem: str) -> None:
        """Raises for the first of those rows. The message quotes its cell, and goes on with `problem`."""
        if which.any():
            raise self.error(field, which.idxmax(), f"{self[field][which.idxmax()]} {problem}".strip())

    def unreadable(self, which: pd.Series, field: str, explain: Callable[[str], object]) -> None:
        """Raises for the first of those cells. In a log, a minority of such cells is only reported."""
        if count := int(which.sum()):
            error = self.error(field, which.idxmax(), explain(self[field][which.idxmax()]))
            if not self.is_log or count > min(len(which) / 2, _MAX_ODD_CELLS):
                raise error
            self._unreadable.append((count, error))

    def convert(self, cells: pd.Series, function: Callable[[str], Any], *, required: bool = False) -> pd.Series:
        """`function` of each cell. It may raise `ValueError`. Unless a value is `required`, a blank cell gives None."""
        results, problems = {}, {}
        for cell in cells.unique():
            try:
                if len(cell) > _LONGEST_CELL:
                    raise ValueError(f"more than {_LONGEST_CELL:,} characters")
                if required and not cell:
                    raise ValueError("no value")
                if required or cell.lower() not in BLANKS:
                    results[cell] = function(cell)
            except (ValueError, OverflowError) as error:
                problems[cell] = str(error)
        if problems:
            self.unreadable(cells.isin(problems), cells.name, problems.get)
        return pd.Series(list(map(results.get, cells.tolist())), cells.index, dtype=object)

    def numbers(self, cells: pd.Series, special: SpecialForm | None = None, *, required: bool = False) -> pd.Series:
        """Finite numbers, with NaN for blank cells."""

        def prepare(cell: str) -> str | float:
            number = special(cell) if special and not cell.isdecimal() else None
            return self.with_point(cell) if number is None else number

        prepared = self.convert(cells, prepare, required=required)
        numbers = pd.to_numeric(prepared.to_numpy(), errors="coerce").astype(float)
        self.unreadable(prepared.notna() & ~np.isfinite(numbers), cells.name, "{!r} is not a number".format)
        return pd.Series(np.where(np.isfinite(numbers), numbers, np.nan), cells.index)

    def counts(self, field: str, *, required: bool = True) -> pd.Series:
        """Whole numbers from 0 to a million."""
        numbers = self.numbers(self[field], required=required)
        self.refuse(
            (numbers % 1 > 0) | (numbers < 0) | (numbers > 1e6), field, "is not a whole number from 0 to a million"
        )
        return numbers.astype(int) if required else numbers

    def with_point(self, text: str) -> str:
        """Writes 1.234,5 as 1234.5. The file's decimal mark decides only where the text alone does not."""
        text = text if text.isascii() else text.translate(_FULL_WIDTH)
        if text.isdecimal() or not (marks := _fitting_marks(text)):
            return text
        mark = self._decimal_mark if AMBIGUOUS_NUMBER.fullmatch(text) else marks[0]
        if mark is None:
            whole = re.sub("[.,]", "", text)
            raise ValueError(f"{text} could be {whole} or {int(whole) / 1000:g}. Write {whole} or {text}0.")
        return re.sub(rf"[^\deE{mark}+-]", "", text).replace(",", ".")

    def skip(self, which: pd.Series, reason: str) -> None:
        """Leaves rows out, and notes why. It raises if none is left."""
        if which.any():
            self._skipped[reason] += which.index[which].tolist()
            self.values = self.values[~which]
            self._require_rows()

    def _require_rows(self) -> None:
        if not len(self.values):
            raise ValueError(f"no {self._noun}" + (f". Skipped {self.skipped()}." if self.skipped() else ""))

    def drop(self, *fields: str) -> None:
        """Notes that columns turned out to be of no use."""
        self.names = {field: name for field, name in self.names.items() if field not in fields}

    def skipped(self) -> str:
        """How many rows were left out for each reason, and the first of them."""
        return "; ".join(
            f"{len(numbers):,} {reason} ({'first: ' if len(numbers) > 1 else ''}{self._row_noun} {min(numbers)})"
            for reason, numbers in self._skipped.items()
            if numbers
        )

    def report(self, path: str | Path, count: int) -> str:
        """What was read, from which columns, and what was not."""
        noun = self._noun.removesuffix("s") if count == 1 else self._noun
        parts = [f"Read {count:,} {noun} from {path}."]
        renamed = [f"{field}={name}" for field, name in self.names.items() if letters(field) != letters(name)]
        if renamed:
            parts.append(f"Columns: {', '.join(renamed)}.")
        if self.skipped():
            parts.append(f"Skipped {self.skipped()}.")
        if self._unreadable:
            counts, errors = zip(*self._unreadable, strict=True)
            parts.append(f"Unreadable cells count as blank: {sum(counts):,} ({errors[0]}).")
        if ignored := [name for name in self._header if name and name not in self.names.values()]:
            more = len(ignored) - _MAX_LISTED_COLUMNS
            listed = ", ".join(ignored[:_MAX_LISTED_COLUMNS]) + (f" and {more} more" if more > 0 else "")
            parts.append(f"Ignored columns: {listed}.")
        return " ".join(parts)


def find_table(
    text: str, names: Mapping[str, Sequence[str]], needed: Sequence[str], max_rows: int, noun: str, advice: str
) -> Table:
    """The table whose header has the `needed` fields, under any of their `names`. If none has, `advice` is shown."""
    try:
        records = find_records(
            text, lambda header: [each for each in needed if each not in find_columns(header, names)]
        )
    except NoHeaderError as error:
        raise ValueError(f"{error} {advice}") from None
    return Table(records, find_columns(records.header, names), max_rows, noun)


def _is_row_with_id(cells: Sequence[str]) -> bool:
    """Whether a row that starts with # is a job with an id such as #101. Every job has at least three more cells."""
    return bool(re.match(r"#[^\s#]", cells[0])) and sum(bool(cell.strip()) for cell in cells[1:]) >= 3


def _fitting_marks(text: str) -> tuple[str, ...]:
    return tuple(mark for mark, form in _WRITTEN_WITH.items() if form.fullmatch(text))


def _decimal_mark(cells: Iterable[str], usual: str | None) -> str | None:
    """A file's decimal mark, if some of its numbers can be read in one way only, and they agree."""
    readings = {(_fitting_marks(cell), "," in cell) for cell in cells if "." in cell or "," in cell}
    certain = {marks[0] for marks, _ in readings if len(marks) == 1}
    if not certain and not any(marks and has_comma for marks, has_comma in readings):
        return usual
    return certain.pop() if len(certain) == 1 else None
