"""What a comparison finds, on either simulator."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

Columns = Mapping[str, Sequence[object] | np.ndarray]


@dataclasses.dataclass(frozen=True)
class Result:
    """One scheduler on one workload.

    Attributes:
        workload: Its name.
        jobs: The columns of `--jobs_out`, with id, model, jct and rho among them.
        bin_edges: The times that bound the bins of the next two.
        waiting: Jobs that hold nothing.
        utilisation: The share in use, by kind of resource.
    """

    workload: str
    jobs: Columns
    bin_edges: np.ndarray
    waiting: np.ndarray
    utilisation: Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Every scheduler on every workload.

    Attributes:
        results: By scheduler, one for each workload.
        figures: What `--json` prints.
        table: What is printed otherwise.
        failures: Why schedulers are missing.
        time_unit: Seconds or slots.
    """

    results: Mapping[str, Sequence[Result]]
    figures: Mapping[str, Mapping[str, float]]
    table: str
    failures: Sequence[str]
    time_unit: str


def format_table(rows: Sequence[Sequence[str]], min_width: int = 0) -> str:
    """Names on the left, and figures aligned on the right. A row may stop short."""
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    lines = []
    for name, *cells in rows:
        figures = [cell.rjust(max(width + 1, min_width)) for cell, width in zip(cells, widths[1:], strict=False)]
        lines.append(" ".join([name.ljust(max(widths[0], 12)), *figures]).rstrip())
    return "\n".join(lines)
