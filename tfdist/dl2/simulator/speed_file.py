"""Measured speeds for the original's simulator: its own file, or a table of model, ps, workers and speed.

In its own file each line is a tuple: model, synchronisation mode, batch size, ps tasks, workers, each worker's speed,
and two lists of CPU use. Only the model, the two counts and the sum of the speeds matter.
"""

import ast
import math
import re
from pathlib import Path

from tfdist.console import log
from tfdist.dl2.simulator.models import MODEL_NAMES, Measurement, find_model
from tfdist.tables.records import Rows, records_of
from tfdist.tables.table import Table, find_table
from tfdist.tables.text import find_columns, reading

MAX_ROWS_PER_MODEL = 2000
_MAX_ROWS = 200_000
_LONGEST_LINE = 100_000
_EXAMPLE = "('vgg-16', 'dist_sync', 32, 1, 2, [3.1, 3.0], [], [])"
_NAMES = {
    "model": ["model", "modelname"],
    "ps": ["ps", "numps", "pstasks", "parameterservers"],
    "workers": ["workers", "numworkers", "worker", "numworker"],
    "speed": ["speed", "stepspersecond", "iterationspersecond", "throughput"],
}
_ADVICE = (
    f"Give lines such as {_EXAMPLE}, or a table of {', '.join(_NAMES)}. For speeds by GPU count, use --workload with "
    "--throughputs."
)


def read_speed_file(path: str | Path) -> tuple[Measurement, ...]:
    """Parses a speed file. Blank lines, comments and the order of the lines do not matter."""
    with reading(path, max_megabytes=8) as text:
        if has_tuples := bool(re.search(r"""^[^\S\n]*\(\s*u?['"\u2018\u201c]""", text, re.MULTILINE)):
            records = records_of(list(_NAMES), "line 1", _tuple_rows(text), "line")
            table = Table(records, find_columns(records.header, _NAMES), _MAX_ROWS, "speeds")
        else:
            table = find_table(text, _NAMES, ("model", "workers", "speed"), _MAX_ROWS, "speeds", _ADVICE)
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
