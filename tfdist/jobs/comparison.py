"""What `dl2_compare` finds on either simulator, its table, and the CSV file of `--jobs_out`."""

import csv
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from tfdist.errors import UserError

JobColumns = Mapping[str, Sequence[object] | np.ndarray]


@dataclasses.dataclass(frozen=True)
class SchedulerResult:
    """One scheduler on one workload.

    Attributes:
        workload: Its name.
        jobs: The columns of `--jobs_out`, with id, model, jct and rho among them.
        bin_edges: The times that bound the bins of the next two.
        waiting: Jobs that hold nothing.
        utilisation: The share in use, by kind of resource.
    """

    workload: str
    jobs: JobColumns
    bin_edges: np.ndarray
    waiting: np.ndarray
    utilisation: Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class SchedulerComparison:
    """Every scheduler on every workload.

    Attributes:
        results: By scheduler, one for each workload.
        figures: What `--json` prints.
        table: What is printed otherwise.
        failures: Why schedulers are missing.
        time_unit: Seconds or slots.
    """

    results: Mapping[str, Sequence[SchedulerResult]]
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


# A spreadsheet evaluates a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class JobsFile:
    """A row for each scheduler, workload and job. The path is checked at once, before any scheduler has run."""

    def __init__(self, path: str, inputs: Iterable[str | None]) -> None:
        self._path = Path(path).expanduser()
        if not self._path.parent.is_dir():
            raise UserError(f"--jobs_out={path}: there is no folder {self._path.parent}.")
        if self._path.is_dir():
            raise UserError(f"--jobs_out={path} is a folder. Name a file, such as jobs.csv.")
        if self._path.suffix.lower() in (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".parquet"):
            raise UserError(f"--jobs_out={path}: the file is CSV. Give it a name that ends in .csv.")
        for source in filter(None, inputs):
            if self._path.resolve().is_relative_to(Path(source).expanduser().resolve()):
                raise UserError(f"--jobs_out={path} would change {source}, which this command reads. Put it elsewhere.")

    def save(self, comparison: SchedulerComparison) -> None:
        """Writes the file."""
        try:
            with self._path.open("w", encoding="utf-8", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(["scheduler", "workload", *next(iter(comparison.results.values()))[0].jobs])
                for name, results in comparison.results.items():
                    for result in results:
                        names = [_text(name), _text(result.workload)]
                        writer.writerows([*names, *row] for row in zip(*map(_cells, result.jobs.values()), strict=True))
        except OSError as error:
            raise UserError(f"cannot write {self._path}: {error.strerror}") from None


def _cells(column: Sequence[object] | np.ndarray) -> Iterator[object]:
    if isinstance(column, np.ndarray):
        return (f"{number:.12g}" for number in column)
    return map(_text, column)


def _text(value: object) -> str:
    """A leading apostrophe keeps a cell from being a formula."""
    text = str(value).encode(errors="replace").decode()
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text
