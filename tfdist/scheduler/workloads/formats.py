"""Published formats that are no table with a header: the Standard Workload Format, and Philly's log."""

import datetime
import itertools
import re
from collections.abc import Iterator
from typing import Any

from tfdist.scheduler.workloads import sacct
from tfdist.scheduler.workloads.columns import Columns
from tfdist.tables.records import (
    NoHeaderError,
    Records,
    Rows,
    find_records,
    headerless_records,
    is_json,
    json_entries,
    json_records,
    records_of,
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
            elif entries and sacct.is_json_job(entries[0]):
                entries = list(map(sacct.json_job, entries))
            return json_records(entries, columns.missing)
        if columns.width:
            records = headerless_records(text, columns.width)
        elif _is_swf(text):
            records = records_of(["id", "submit_time", "duration", "gpus"], "line 1", _swf_rows(text), "line")
        else:
            records = sacct.printed_records(text, columns) or find_records(text, columns.missing)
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
    return any(
        len(fields) >= _SWF_FIELDS and all(re.fullmatch(r"-?[\d.]+", field) for field in fields[:_SWF_FIELDS])
        for _, fields in itertools.islice(_swf_lines(text), 1)
    )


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
