"""The CSV file of `dl2_compare --jobs_out`."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tfdist.dl2.comparison.results import Comparison
from tfdist.errors import UserError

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

    def save(self, comparison: Comparison) -> None:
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
