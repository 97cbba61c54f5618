"""A user's files for the original's simulator: a trace, and measured speeds. Importing this loads pandas.

Speeds are a table of model, ps, workers and speed, or the original's own file. There each line is a tuple: model,
synchronisation mode, batch size, ps tasks, workers, each worker's speed, and two lists of CPU use. Only the model, the
two counts and the sum of the speeds matter.
"""

import ast
import math
import re
from pathlib import Path

import numpy as np

from tfdist.console import log
from tfdist.dl2.simulator.models import MODEL_NAMES, Measurement
from tfdist.dl2.simulator.settings import MAX_JOBS, MAX_SLOTS
from tfdist.dl2.simulator.traces import Trace, TraceJob
from tfdist.tables.records import AMBIGUOUS_NUMBER, Rows, records_of
from tfdist.tables.table import Table, find_table
from tfdist.tables.text import find_columns, letters, natural_order, reading

_POSITIONS = {letters(name): position for position, name in enumerate(MODEL_NAMES)}
_NEEDED = TraceJob._fields[:4]
_TRACE_NAMES = {field: [letters(field)] for field in TraceJob._fields}
_TRACE_ADVICE = f"A trace needs {', '.join(_NEEDED)}. For jobs with GPUs and a duration or iterations, use --workload."


def read_trace(path: str | Path) -> Trace:
    """Parses a table or JSON, and says what it read. The order of rows and columns does not matter."""
    with reading(path, max_megabytes=64) as text:
        table = find_table(text, _TRACE_NAMES, _NEEDED, MAX_JOBS, "jobs", _TRACE_ADVICE)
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


def find_model(name: str) -> int:
    """The position in `MODELS` of a model's name, in any letter case and with any punctuation."""
    if letters(name) not in _POSITIONS:
        raise ValueError(
            f"unknown model {name!r}; the original's simulator has {', '.join(MODEL_NAMES)}. For models of your own, "
            "use --workload with --throughputs."
        )
    return _POSITIONS[letters(name)]


MAX_ROWS_PER_MODEL = 2000
_MAX_ROWS = 200_000
_LONGEST_LINE = 100_000
_EXAMPLE = "('vgg-16', 'dist_sync', 32, 1, 2, [3.1, 3.0], [], [])"
_SPEED_NAMES = {
    "model": ["model", "modelname"],
    "ps": ["ps", "numps", "pstasks", "parameterservers"],
    "workers": ["workers", "numworkers", "worker", "numworker"],
    "speed": ["speed", "stepspersecond", "iterationspersecond", "throughput"],
}
_SPEED_ADVICE = (
    f"Give lines such as {_EXAMPLE}, or a table of {', '.join(_SPEED_NAMES)}. For speeds by GPU count, use "
    "--workload with --throughputs."
)


def read_speed_file(path: str | Path) -> tuple[Measurement, ...]:
    """Parses a speed file. Blank lines, comments and the order of the lines do not matter."""
    with reading(path, max_megabytes=8) as text:
        if has_tuples := bool(re.search(r"""^[^\S\n]*\(\s*u?['"\u2018\u201c]""", text, re.MULTILINE)):
            records = records_of(list(_SPEED_NAMES), "line 1", _tuple_rows(text), "line")
            table = Table(records, find_columns(records.header, _SPEED_NAMES), _MAX_ROWS, "speeds")
        else:
            table = find_table(text, _SPEED_NAMES, ("model", "workers", "speed"), _MAX_ROWS, "speeds", _SPEED_ADVICE)
        rows = table.values.assign(
            model=table.convert(table["model"], find_model, required=True),
            ps=table.counts("ps") if "ps" in table.names else 0,
            workers=table.counts("workers"),
            speed=table.numbers(table["speed"], required=True),
        ).drop_duplicates()
        table.refuse(rows["workers"] == 0, "workers", "is too few: a job has at least one worker")
        table.refuse(~rows["speed"].between(0, 1e18), "speed", "is not a number of steps per second")
        for row, model, ps, workers, _ in rows[rows.duplicated(["model", "ps", "workers"])].itertuples():
            problem = f"a second speed for {MODEL_NAMES[model]} with {ps} ps tasks and {workers} workers. Keep one."
            raise table.error("speed", row, problem)
        if (counts := rows["model"].value_counts()).max() > MAX_ROWS_PER_MODEL:
            raise ValueError(
                f"{counts.max()} speeds for {MODEL_NAMES[counts.idxmax()]}; the limit is {MAX_ROWS_PER_MODEL}."
            )
    if not has_tuples:
        log.info(table.report(path, len(rows)))
    return tuple(sorted(rows.itertuples(index=False, name=None)))


def _tuple_rows(text: str) -> Rows:
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if not line or line.startswith("#"):
            continue
        try:
            fields = ast.literal_eval(line.removesuffix(",")) if len(line) <= _LONGEST_LINE else None
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            fields = None
        match fields:
            case (str(name), _, _, int(ps), int(workers), [*speeds], _, _):
                if not speeds or not all(isinstance(speed, int | float) and 0 <= speed < 1e12 for speed in speeds):
                    raise ValueError(f"line {number}: the sixth field must list the workers' speeds, from 0 up")
                if len(speeds) > workers:
                    problem = f"{len(speeds)} speeds for {workers} workers. Write decimals with a point."
                    raise ValueError(f"line {number}: {problem}")
                yield number, [name, str(ps), str(workers), f"{math.fsum(speeds):.16e}"]
            case _:
                raise ValueError(f"line {number}: expected eight fields, as in {_EXAMPLE}")
