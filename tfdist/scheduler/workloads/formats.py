"""The published formats of workloads: the Standard Workload Format (SWF), Philly's log, and what Slurm's sacct prints.

sacct neither quotes nor escapes, so a job's name or comment may hold the delimiter, a quote or a line break.
"""

import datetime
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tfdist.scheduler.workloads.columns import Columns
from tfdist.tables.records import (
    MAX_COLUMNS,
    NoHeaderError,
    Records,
    Rows,
    find_records,
    headerless_records,
    is_json,
    json_entries,
    json_records,
    records_of,
    require_size,
)
from tfdist.tables.text import letters, lines

_SWF_FIELDS = 18


def workload_records(text: str, columns: Columns) -> Records:
    """The records of a workload in any format."""
    try:
        if is_json(text):
            entries = json_entries(text)
            if entries and "attempts" in entries[0]:
                entries = [_philly_job(number, entry) for number, entry in enumerate(entries, start=1)]
            elif entries and all(isinstance(entries[0].get(key), dict) for key in ("time", "tres")):
                entries = list(map(_sacct_job, entries))
            return json_records(entries, columns.missing)
        if columns.width:
            records = headerless_records(text, columns.width)
        elif _is_swf(text):
            records = records_of(["id", "submit_time", "duration", "gpus"], "line 1", _swf_rows(text), "line")
        else:
            from_sacct = _parsable_records(text, columns) or _fixed_width_records(text, columns)
            records = from_sacct or find_records(text, columns.missing)
        if absent := columns.missing(records.header):
            raise NoHeaderError(records.header_place, records.header, absent)
        return records
    except NoHeaderError as error:
        found = f" It has {', '.join(filter(None, map(str.strip, error.header)))}." if error.header else ""
        if "arrvtime" in map(letters, error.header):
            raise ValueError(f"{error} A file with arrv_time and num_epochs is read by --trace.") from None
        raise ValueError(
            f"{error}{found} A --workload needs submit_time, gpus, and a duration or iterations. Name other columns "
            "as in --columns=submit_time=Queued,gpus=Cards, or without a header number them: submit_time=2,gpus=5."
        ) from None


def _swf_lines(text: str) -> Iterator[tuple[int, list[str]]]:
    numbered = ((number, line.split()) for number, line in enumerate(lines(text), start=1))
    return ((number, fields) for number, fields in numbered if fields and fields[0][0] not in ";#\x1a")


def _is_swf(text: str) -> bool:
    _, fields = next(_swf_lines(text), (0, []))
    return len(fields) >= _SWF_FIELDS and all(re.fullmatch(r"-?[\d.]+", field) for field in fields[:_SWF_FIELDS])


def _swf_rows(text: str) -> Rows:
    """Processors count as GPUs: those that the job was given, or else those that it requested. -1 is no value."""
    for number, fields in _swf_lines(text):
        if len(fields) < _SWF_FIELDS:
            raise ValueError(f"line {number} has {len(fields)} fields; the Standard Workload Format has {_SWF_FIELDS}")
        job, submit_time, _, duration, given, _, _, requested, _, _, status = fields[:11]
        # A status of 2, 3 or 4 marks one part of a checkpointed job, which also has a line of its own.
        if status not in ("2", "3", "4"):
            cells = [job, submit_time, duration, requested if given in ("-1", "0") else given]
            yield number, ["" if re.fullmatch(r"-1(\.0*)?", cell) else cell for cell in cells]


def _philly_job(number: int, entry: dict[str, Any]) -> dict[str, Any]:
    """A job of cluster_job_log runs for as long as its attempts did in all, on the GPUs of the last."""
    job = {key: value for key, value in entry.items() if key != "attempts"} | {"gpus": None, "duration": None}
    try:
        attempts = entry["attempts"]
        spans = [(attempt.get("start_time"), attempt.get("end_time")) for attempt in attempts]
        timed = [span for span in spans if None not in span and "None" not in span]
        if timed and timed[-1] == spans[-1]:
            moments = [list(map(datetime.datetime.fromisoformat, span)) for span in timed]
            # A change of the clocks can make an attempt end before it starts, and then its length is not known.
            if all(start <= end for start, end in moments):
                job["duration"] = round(sum((end - start).total_seconds() for start, end in moments))
            job["gpus"] = sum(len(machine["gpus"]) for machine in attempts[-1]["detail"])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"entry {number}: attempts must list a start_time, an end_time and a detail each") from None
    return job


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
    """With --parsable2, sacct puts a | between cells. None means that the text has no such header."""
    if not (found := _HEADER.search(text, 0, _MAX_TITLE)) or columns.missing(header := found[0].split("|")):
        return None
    require_size(text.count("\n"), len(header))
    header_row = text.count("\n", 0, found.start()) + 1
    rows = _parsable_rows(text[found.end() + 1 :], header_row + 1, header, columns.find(header).values())
    return records_of(header, f"row {header_row}", rows)


def _parsable_rows(text: str, first_row: int, header: Sequence[str], used: Collection[int]) -> Rows:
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


def _sacct_job(entry: dict[str, Any]) -> dict[str, Any]:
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
