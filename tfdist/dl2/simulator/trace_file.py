"""A user's own trace for the original's simulator."""

import re
from pathlib import Path

import numpy as np

from tfdist.console import log
from tfdist.dl2.simulator.models import find_model
from tfdist.dl2.simulator.settings import MAX_JOBS, MAX_SLOTS
from tfdist.dl2.simulator.traces import Trace, TraceJob
from tfdist.tables.records import AMBIGUOUS_NUMBER
from tfdist.tables.table import find_table
from tfdist.tables.text import letters, natural_order, reading

_NEEDED = TraceJob._fields[:4]
_NAMES = {field: [letters(field)] for field in TraceJob._fields}
_ADVICE = f"A trace needs {', '.join(_NEEDED)}. For jobs with GPUs and a duration or iterations, use --workload."


def read_trace(path: str | Path) -> Trace:
    """Parses a table or JSON, and says what it read. The order of rows and columns does not matter."""
    with reading(path, max_megabytes=64) as text:
        table = find_table(text, _NAMES, _NEEDED, MAX_JOBS, "jobs", _ADVICE)
        ids = table.convert(table["id"], _id, required=True)
        if (repeats := ids.duplicated()).any():
            raise table.error("id", repeats.idxmax(), f"a second job with the id {ids[repeats.idxmax()]}")
        models = table.convert(table["model"], find_model, required=True)
        arrivals = table.numbers(table["arrv_time"], required=True)
        problem = f"is not a slot from 0 to {MAX_SLOTS - 1}. For times in seconds, use --workload."
        table.refuse(~arrivals.between(0, MAX_SLOTS - 1), "arrv_time", problem)
        epochs = table.numbers(table["num_epochs"], required=True)
        real_epochs = table.numbers(table["real_num_epochs"]).fillna(epochs)
        table.refuse(epochs <= 0, "num_epochs", "is not a number of epochs above 0")
        table.refuse(real_epochs <= 0, "real_num_epochs", "is not a number of epochs above 0")
    log.info(table.report(path, len(ids)))
    slots = np.ceil(arrivals).astype(int)  # A job that arrives during a slot is first seen by the next.
    return sorted(map(TraceJob, ids, models, slots, epochs, real_epochs), key=lambda job: natural_order(str(job.id)))


def _id(cell: str) -> int | str:
    """A number, which a spreadsheet may have saved as 7.0, or else the text as it is, such as 007."""
    whole = re.fullmatch(r"(0|[1-9][0-9]*)([.,]0+)?", cell)
    return int(whole[1]) if whole and not AMBIGUOUS_NUMBER.fullmatch(cell) else cell
