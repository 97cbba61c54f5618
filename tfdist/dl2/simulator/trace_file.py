"""A user's own trace for the original's simulator."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from tfdist.console import log
from tfdist.dl2.simulator.models import find_model
from tfdist.dl2.simulator.settings import MAX_JOBS, MAX_SLOTS
from tfdist.dl2.simulator.traces import Trace, TraceJob
from tfdist.tables.numbers import AMBIGUOUS, is_blank
from tfdist.tables.records import NoHeaderError, find_records
from tfdist.tables.table import Table, find_columns
from tfdist.tables.text import letters, natural_order, reading

MAX_MEGABYTES = 64

_REQUIRED = TraceJob._fields[:4]
_NAMES = {field: [letters(field)] for field in TraceJob._fields}


def read_trace(path: str | Path) -> Trace:
    """Parses a table or JSON, and says what it read. The order of rows and columns does not matter."""
    with reading(path, MAX_MEGABYTES) as text:
        try:
            records = find_records(text, _missing)
        except NoHeaderError as error:
            raise ValueError(
                f"{error} A trace needs {', '.join(_REQUIRED)}. For jobs with GPUs and a duration or iterations, use "
                "--workload."
            ) from None
        table = Table(records, find_columns(records.header, _NAMES), MAX_JOBS, "jobs")
        jobs: dict[int | str, TraceJob] = {}
        for row in range(len(table)):
            job = _job(table, row)
            if jobs.setdefault(job.id, job) is not job:
                raise table.error("id", row, f"a second job with the id {job.id}")
    log.info(table.report(path, len(jobs)))
    return sorted(jobs.values(), key=lambda job: natural_order(str(job.id)))


def _missing(header: Sequence[str]) -> list[str]:
    columns = find_columns(header, _NAMES)
    return [field for field in _REQUIRED if field not in columns]


def _job(table: Table, row: int) -> TraceJob:
    def slot(cell: str) -> int:
        """A job that arrives during a slot is first seen by the next."""
        if not 0 <= (arrival := table.number(cell)) <= MAX_SLOTS - 1:
            raise ValueError(f"{cell} is not a slot from 0 to {MAX_SLOTS - 1}. For times in seconds, use --workload.")
        return math.ceil(arrival)

    def epochs(cell: str) -> float:
        if (number := table.number(cell)) <= 0:
            raise ValueError(f"{cell} is not a number of epochs above 0")
        return number

    real_length = "num_epochs" if is_blank(table.cell("real_num_epochs", row)) else "real_num_epochs"
    return TraceJob(
        id=table.parse("id", row, _id),
        model=table.parse("model", row, find_model),
        arrv_time=table.parse("arrv_time", row, slot),
        num_epochs=table.parse("num_epochs", row, epochs),
        real_num_epochs=table.parse(real_length, row, epochs),
    )


def _id(cell: str) -> int | str:
    whole = re.fullmatch(r"(\d+)([.,]0+)?", cell)
    return int(whole[1]) if whole and not AMBIGUOUS.fullmatch(cell) else str(cell)
