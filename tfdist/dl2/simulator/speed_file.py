"""Measured speeds for the original's simulator: its own file, or a table of model, ps, workers and speed.

In its own file each line is a tuple: model, synchronisation mode, batch size, ps tasks, workers, each worker's speed,
and two lists of CPU use. Only the model, the two counts and the sum of the speeds matter.
"""

import ast
import collections
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tfdist.console import log
from tfdist.dl2.simulator.models import MODEL_NAMES, find_model
from tfdist.tables.numbers import ExactNumber
from tfdist.tables.records import NoHeaderError, Records, Rows, find_records
from tfdist.tables.table import Table, find_columns
from tfdist.tables.text import reading

# The model's position in `MODELS`, ps tasks (0 for a job without any), workers, and the job's steps per second.
Measurement = tuple[int, int, int, float]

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


def read_speed_file(path: str | Path) -> tuple[Measurement, ...]:
    """Parses a speed file. Blank lines, comments and the order of the lines do not matter."""
    with reading(path, max_megabytes=8) as text:
        tuples = bool(re.search(r"""^[^\S\n]*\(\s*u?['"\u2018\u201c]""", text, re.MULTILINE))
        records = Records(list(_NAMES), "line 1", _tuple_rows(text), "line") if tuples else _table_records(text)
        table = Table(records, find_columns(records.header, _NAMES), _MAX_ROWS, "speeds")
        speeds: dict[tuple[int, int, int], float] = {}
        for row, (model, ps, workers, speed) in enumerate(_measurements(table)):
            if speeds.setdefault((model, ps, workers), speed) != speed:
                problem = f"a second speed for {MODEL_NAMES[model]} with {ps} ps tasks and {workers} workers. Keep one."
                raise table.error("speed", row, problem)
        model, rows = collections.Counter(model for model, _, _ in speeds).most_common(1)[0]
        if rows > MAX_ROWS_PER_MODEL:
            raise ValueError(f"{rows} speeds for {MODEL_NAMES[model]}; the limit is {MAX_ROWS_PER_MODEL}.")
    if not tuples:
        log.info(table.report(path, len(speeds)))
    return tuple((*key, speed) for key, speed in sorted(speeds.items()))


def _measurements(table: Table) -> Iterator[Measurement]:
    for row in range(len(table)):
        model = table.parse("model", row, find_model)
        ps = table.parse("ps", row, table.count) if "ps" in table.cells else 0
        workers, speed = table.parse("workers", row, table.count), table.parse("speed", row, table.number)
        if workers == 0:
            raise table.error("workers", row, "a job has at least one worker")
        if not 0 <= speed < 1e18:
            raise table.error("speed", row, f"{speed:g} is not a number of steps per second")
        yield model, ps, workers, speed


def _table_records(text: str) -> Records:
    def missing(header: Sequence[str]) -> list[str]:
        return [field for field in ("model", "workers", "speed") if field not in find_columns(header, _NAMES)]

    try:
        return find_records(text, missing)
    except NoHeaderError as error:
        raise ValueError(
            f"{error} Give lines such as {_EXAMPLE}, or a table of "
            f"{', '.join(_NAMES)}. For speeds by GPU count, use --workload with --throughputs."
        ) from None


def _tuple_rows(text: str) -> Rows:
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if line and not line.startswith("#"):
            try:
                yield number, _cells(line.removesuffix(","))
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None


def _cells(line: str) -> list[str]:
    try:
        fields = ast.literal_eval(line) if len(line) <= _LONGEST_LINE else None
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        fields = None
    match fields:
        case (str(name), _, _, int(ps), int(workers), [*speeds], _, _):
            if not speeds or not all(isinstance(speed, int | float) and 0 <= speed < 1e12 for speed in speeds):
                raise ValueError("the sixth field must list the workers' speeds, as numbers from 0 up")
            if len(speeds) > workers:
                raise ValueError(f"{len(speeds)} speeds for {workers} workers. Write decimals with a point.")
            return [name, str(ps), str(workers), ExactNumber(math.fsum(speeds))]
    raise ValueError(f"expected eight fields, as in {_EXAMPLE}")
