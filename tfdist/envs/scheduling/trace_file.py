"""A user's own trace, as CSV or as a JSON list."""

import csv
import io
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tfdist.envs.scheduling.models import find_model, letters
from tfdist.envs.scheduling.settings import MAX_JOBS, MAX_SLOTS
from tfdist.envs.scheduling.text_file import read_text
from tfdist.envs.scheduling.traces import Job, Trace
from tfdist.errors import UserError

MAX_MEGABYTES = 64

_REQUIRED = Job._fields[:4]
_NUMBERS = Job._fields[2:]
_COLUMNS = {letters(name): name for name in Job._fields}
_MAX_TITLE_ROWS = 100
# 28,500 and 28.500: a decimal mark or a thousands separator?
_AMBIGUOUS = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}")
# A number by its decimal mark, with or without thousands separators.
_WRITTEN_WITH = {
    mark: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}'\u2019\s]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, other in (".,", ",.")
}


class _Row(NamedTuple):
    where: str
    cells: dict[str, Any]


def read_trace(path: str | Path) -> Trace:
    """Parses a trace file. The order of rows and columns, titles, blank rows and extra columns do not matter."""
    text = read_text(path, MAX_MEGABYTES)
    try:
        if re.match(r"\s*(\{|\[\s*[{\[\]])", text) or Path(path).suffix.lower() == ".json":
            source, usual_mark = _json_rows(text), None
        else:
            source, usual_mark = _csv_rows(text)
        rows = list(itertools.islice(source, MAX_JOBS + 1))
        if len(rows) > MAX_JOBS:
            raise ValueError(f"more than {MAX_JOBS} jobs, which is the limit")
        if not rows:
            raise ValueError("no jobs")
        return _jobs(rows, _decimal_mark(rows, usual_mark))
    except (ValueError, csv.Error, RecursionError) as error:
        raise UserError(f"{path}: {error}") from None


def _json_rows(text: str) -> Iterator[_Row]:
    document = json.loads(text)
    if isinstance(document, dict):
        document = {letters(key): value for key, value in document.items()}.get("jobs")
    if not isinstance(document, list):
        raise ValueError(f"expected a list of jobs, each with {', '.join(_REQUIRED)}")
    for number, entry in enumerate(document, start=1):
        if not isinstance(entry, dict):
            raise ValueError(f"entry {number} is not an object with {', '.join(_REQUIRED)}")
        where, values = f"entry {number}", list(entry.values())
        yield _Row(where, {name: values[place] for name, place in _find_columns(entry, where).items()})


def _csv_rows(text: str) -> tuple[Iterator[_Row], str | None]:
    """The rows under the header, and the decimal mark that the delimiter suggests."""
    closest: tuple[int, list[str]] = (1, list(_REQUIRED))
    for delimiter in ",;\t| ":
        records = enumerate(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), start=1)
        for number, header in itertools.islice(records, _MAX_TITLE_ROWS):
            found = set(map(letters, header))
            missing = [name for name in _REQUIRED if letters(name) not in found]
            if not missing:
                return _body(records, header, f"row {number}"), "." if delimiter == "," else None
            if len(missing) < len(closest[1]):
                closest = number, missing
    raise ValueError(f"row {closest[0]} has no column {', '.join(closest[1])}. A header needs {', '.join(_REQUIRED)}.")


def _body(records: Iterator[tuple[int, list[str]]], header: list[str], header_row: str) -> Iterator[_Row]:
    columns = _find_columns(header, header_row)
    for number, cells in records:
        if not any(map(str.strip, cells)) or cells[0].startswith("#") or cells == header:
            continue
        if any(map(str.strip, cells[len(header) :])):
            raise ValueError(
                f"row {number}, column {len(header) + 1}: more cells than the header has. A comma inside a number "
                "needs quotes around it."
            )
        yield _Row(f"row {number}", {name: cells[place] for name, place in columns.items() if place < len(cells)})


def _find_columns(names: Iterable[str], where: str) -> dict[str, int]:
    columns: dict[str, int] = {}
    for place, written in enumerate(names):
        if (name := _COLUMNS.get(letters(written))) and columns.setdefault(name, place) != place:
            raise ValueError(f"{where}, column {name}: the column appears twice")
    return columns


def _decimal_mark(rows: list[_Row], usual: str | None) -> str | None:
    """The file's decimal mark, if any of its numbers can be read in one way only."""
    texts = {cell.strip() for row in rows for name in _NUMBERS if isinstance(cell := row.cells.get(name), str)}
    readings = {tuple(mark for mark, form in _WRITTEN_WITH.items() if form.fullmatch(text)) for text in texts}
    marks = [mark for mark in _WRITTEN_WITH if (mark,) in readings]
    if not marks and not any("," in text for text in texts):
        return usual
    return marks[0] if len(marks) == 1 else None


def _jobs(rows: list[_Row], mark: str | None) -> Trace:
    jobs: dict[int | str, Job] = {}
    for where, cells in rows:
        values: dict[str, Any] = {}
        for name in Job._fields:
            try:
                values[name] = _value(name, cells.get(name), mark, values)
            except (ValueError, OverflowError) as error:
                raise ValueError(f"{where}, column {name}: {error}") from None
        if values["id"] in jobs:
            raise ValueError(f"{where}, column id: a second job with the id {values['id']}")
        jobs[values["id"]] = Job(**values)
    return sorted(jobs.values(), key=lambda job: _natural_order(str(job.id)))


def _value(name: str, cell: Any, mark: str | None, earlier: dict[str, Any]) -> Any:
    text = "" if cell is None else str(cell).strip()
    if not text:
        if name in _REQUIRED:
            raise ValueError("no value")
        return earlier["num_epochs"]
    if name == "id":
        whole = re.fullmatch(r"(\d+)([.,]0+)?", text)
        return int(whole[1]) if whole and not _AMBIGUOUS.fullmatch(text) else text
    if name == "model":
        return find_model(text)
    number = float(cell) if type(cell) in (int, float) else _number(text, mark)
    if name == "arrv_time":
        if not (0 <= number < MAX_SLOTS and number.is_integer()):
            raise ValueError(f"{text} is not a slot: it must be a whole number from 0 to {MAX_SLOTS - 1}")
        return int(number)
    if not 0 < number < math.inf:
        raise ValueError(f"{text} is not a number of epochs above 0")
    return number


def _number(text: str, file_mark: str | None) -> float:
    marks = [mark for mark, form in _WRITTEN_WITH.items() if form.fullmatch(text)]
    if not marks or not re.match(r"[+-]?[.,]?\d", text):
        raise ValueError(f"{text!r} is not a number")
    mark = file_mark if _AMBIGUOUS.fullmatch(text) else marks[0]
    if mark is None:
        whole = re.sub("[.,]", "", text)
        raise ValueError(f"{text} could be {whole} or {int(whole) / 1000:g}. Write {whole} or {text}0.")
    return float(re.sub(rf"[^\deE{mark}+-]", "", text).replace(",", "."))


def _natural_order(name: str) -> list[tuple[int, str]]:
    """Sorts 2 before 10, and job2 before job10."""
    return [(int(part) if part.isdecimal() else -1, part) for part in re.split(r"(\d+)", name)]
