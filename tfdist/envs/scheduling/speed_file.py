"""The original's file of measured speeds.

Each line is a tuple: model, synchronisation mode, batch size, ps tasks, workers, each worker's speed, and two lists of
CPU use. Only the model, the two counts and the sum of the speeds matter.
"""

import ast
import collections
import math
from pathlib import Path

from tfdist.envs.scheduling.models import MODEL_NAMES, find_model
from tfdist.envs.scheduling.text_file import read_text
from tfdist.errors import UserError

# The model's position in `MODELS`, ps tasks, workers, and the job's steps per second.
Measurement = tuple[int, int, int, float]

MAX_ROWS_PER_MODEL = 2000
_EXAMPLE = "('vgg-16', 'dist_sync', 32, 1, 2, [3.1, 3.0], [], [])"


def read_speed_file(path: str | Path) -> tuple[Measurement, ...]:
    """Parses a speed file. Blank lines, comments and the order of the lines do not matter."""
    speeds: dict[tuple[int, int, int], float] = {}
    for number, line in enumerate(read_text(path, max_megabytes=8).split("\n"), start=1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            model, ps, workers, speed = _parse(line.strip())
        except ValueError as error:
            raise UserError(f"{path}, line {number}: {error}") from None
        if speeds.setdefault((model, ps, workers), speed) != speed:
            raise UserError(
                f"{path}, line {number}: a second speed for {MODEL_NAMES[model]} with {ps} ps tasks and {workers} "
                "workers. Keep one."
            )
    if not speeds:
        raise UserError(f"{path} holds no speeds. A line looks like {_EXAMPLE}")
    model, rows = collections.Counter(model for model, _, _ in speeds).most_common(1)[0]
    if rows > MAX_ROWS_PER_MODEL:
        raise UserError(f"{path} has {rows} speeds for {MODEL_NAMES[model]}; the limit is {MAX_ROWS_PER_MODEL}.")
    return tuple((*key, speed) for key, speed in sorted(speeds.items()))


def _parse(line: str) -> Measurement:
    try:
        fields = ast.literal_eval(line)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        fields = None
    match fields:
        case (str(name), _, _, int(ps), int(workers), [*speeds], _, _):
            if not (1 <= ps <= 10**6 and 1 <= workers <= 10**6):
                raise ValueError(f"{ps} ps tasks and {workers} workers: both must be from 1 to a million")
            if not speeds or not all(isinstance(speed, int | float) and 0 <= speed < 1e12 for speed in speeds):
                raise ValueError("the sixth field must list the workers' speeds, as numbers from 0 up")
            if len(speeds) > workers:
                raise ValueError(f"{len(speeds)} speeds for {workers} workers. Write decimals with a point.")
            return find_model(name), ps, workers, math.fsum(speeds)
    raise ValueError(f"expected eight fields, as in {_EXAMPLE}")
