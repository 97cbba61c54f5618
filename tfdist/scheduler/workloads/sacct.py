"""What Slurm's `sacct` prints: by default, with --parsable2, or with --json.

It neither quotes nor escapes, so a job's name or comment may hold the delimiter, a quote or a line break.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

from tfdist.scheduler.workloads.columns import Columns
from tfdist.tables.records import MAX_COLUMNS, Records, Rows, records_of, require_size
from tfdist.tables.text import lines

_HEADER = re.compile(r"^(?:\w+\|)*Submit(?:\|\w*)*$", re.MULTILINE)
_DASHED_HEADER = re.compile(r"^(.+)\n\s*?^( *-+ +-[- ]*)$", re.MULTILINE)
_MAX_TITLE = 10_000
_LONGEST_ROW = 10_000
# The columns that hold whatever a user typed.
_FREE_TEXT = re.compile("JobName|.*Comment|Constraints|SubmitLine|WorkDir|Extra|Licenses|WCKey|Std(In|Out|Err)")
# What other columns look like, which tells whether a row's cells are in their places.
_TIME = r"\d[-+\d:T /]{7,}|Unknown|None"
_SHAPES = {
    **dict.fromkeys(["JobID", "JobIDRaw"], r"\d\S*"),
    **dict.fromkeys(["Submit", "Start", "End"], _TIME),
    **dict.fromkeys(["Elapsed", "ElapsedRaw"], r"[-\d:]+"),
    **dict.fromkeys(["AllocTRES", "ReqTRES"], r"([^\s=]+=\S+)?"),
    "State": r"[A-Z_]+( by \d+)?",
}


def printed_records(text: str, columns: Columns) -> Records | None:
    """The records, if the text has a header in one of sacct's two styles, with the needed columns."""
    return _parsable_records(text, columns) or _fixed_width_records(text, columns)


def _fixed_width_records(text: str, columns: Columns) -> Records | None:
    """By default, a run of dashes under each name marks its column. Cells may be empty, or hold spaces."""
    if not (found := _DASHED_HEADER.search(text, 0, _MAX_TITLE)):
        return None
    starts = [dashes.start() for dashes in re.finditer("-+", found[2])][1:MAX_COLUMNS]
    spans = list(map(slice, [0, *starts], [*starts, None]))
    if columns.missing(header := [found[1][span].strip() for span in spans]):
        return None

    def cells(line: str) -> list[str]:
        data = line.encode()
        if len(line) < len(data) == len(found[2]):  # sacct pads a name such as "Müller" by its bytes.
            return [data[span].decode(errors="replace") for span in spans]
        return [line[span] for span in spans]

    require_size(text.count("\n"), len(header))
    numbered = enumerate(text[found.end() :].split("\n"), start=text.count("\n", 0, found.end()) + 1)
    header_row = text.count("\n", 0, found.start()) + 1
    return records_of(header, f"row {header_row}", ((number, cells(line)) for number, line in numbered))


def _parsable_records(text: str, columns: Columns) -> Records | None:
    if not (found := _HEADER.search(text, 0, _MAX_TITLE)) or columns.missing(header := found[0].split("|")):
        return None
    require_size(text.count("\n"), len(header))
    header_row = text.count("\n", 0, found.start()) + 1
    rows = _rows(text[found.end() + 1 :], header_row + 1, header, columns.find(header).values())
    return records_of(header, f"row {header_row}", rows)


def _rows(text: str, first_row: int, header: Sequence[str], used: Collection[int]) -> Rows:
    """Joins the lines of a row that a line break has cut, unless the next line is a whole row by itself."""
    start, unfinished = 0, ""
    for number, line in enumerate(lines(text), start=first_row):
        if not line.strip():
            continue
        cells = line.removesuffix("\n").split("|")
        row = cells if len(cells) == len(header) and not unfinished else _aligned(line, header, used)
        if row:
            if unfinished:
                yield start, None
            yield number, row
            unfinished = ""
            continue
        start, unfinished = start if unfinished else number, unfinished + line
        if unfinished.count("|") >= len(header) - 1 or len(unfinished) > _LONGEST_ROW:
            yield start, _aligned(unfinished, header, used)
            unfinished = ""
    if unfinished:
        yield start, None


def _aligned(text: str, header: Sequence[str], used: Collection[int]) -> list[str] | None:
    """The row with its surplus cells joined into one column of free text, if that can be done in one way only."""
    cells = text.removesuffix("\n").split("|")
    if (surplus := len(cells) - len(header)) < 0:
        return None
    readings = {}
    for place in [place for place, name in enumerate(header) if _FREE_TEXT.fullmatch(name)] if surplus else [0]:
        end = place + surplus + 1
        row = [*cells[:place], "|".join(cells[place:end]), *cells[end:]]
        if all(re.fullmatch(_SHAPES[name], cell) for name, cell in zip(header, row, strict=True) if name in _SHAPES):
            readings[tuple(row[column] for column in used)] = row
    return readings.popitem()[1] if len(readings) == 1 else None


def is_json_job(entry: dict[str, Any]) -> bool:
    """Whether an entry is one of the jobs of `sacct --json`."""
    return isinstance(entry.get("time"), dict) and isinstance(entry.get("tres"), dict)


def json_job(entry: dict[str, Any]) -> dict[str, Any]:
    """A job of `sacct --json`, under the names of sacct's columns."""
    allocated, state = _at(entry, "tres", "allocated"), _at(entry, "state", "current")
    counts = {
        "/".join(str(part) for part in (_at(resource, "type"), _at(resource, "name")) if part): _at(resource, "count")
        for resource in (allocated if isinstance(allocated, list) else [])
    }
    times = {"Submit": "submission", "Start": "start", "End": "end", "ElapsedRaw": "elapsed"}
    return {
        "JobID": _at(entry, "job_id"),
        "JobName": _at(entry, "name"),
        **{column: _at(entry, "time", key) for column, key in times.items()},
        "AllocTRES": ",".join(f"{name}={count}" for name, count in counts.items()),
        "AllocCPUS": counts.get("cpu"),
        "State": state[0] if isinstance(state, list) and state else state,
    }


def _at(value: Any, *keys: str) -> Any:
    """The value under those keys, or None. Some versions of Slurm write a number as {"set": true, "number": 5}."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value.get("number") if isinstance(value, dict) else value
