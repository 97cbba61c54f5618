"""From the settings to the workloads that they name."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tfdist.console import log
from tfdist.errors import UserError
from tfdist.scheduler.config import GENERATED, MAX_JOBS, WorkloadSettings
from tfdist.scheduler.workloads.workload import Workload, generate_workload
from tfdist.tables.text import natural_order

_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".swf", ".log", ".out", ".trace")
_MAX_FILES = 10_000


def load_workloads(settings: WorkloadSettings, seed: int | Sequence[int] = 0, count: int = 8) -> list[Workload]:
    """Reads `--workload`, and says what it read. Without one, or for `generated`, draws `count` from `seed`."""
    if settings.generates:
        if settings.throughputs or settings.columns:
            raise UserError("--throughputs and --columns describe your own jobs. Name those with --workload=FILE.")
        rng = np.random.default_rng(seed)
        return [generate_workload(rng, settings.capacity, f"{GENERATED}-{i + 1}") for i in range(count)]

    from tfdist.scheduler.workloads.columns import Columns  # Only a file needs pandas.
    from tfdist.scheduler.workloads.files import read_throughputs, read_workload

    columns, paths = Columns(settings.columns), _files(settings)
    throughputs = read_throughputs(settings.throughputs) if settings.throughputs else {}
    workloads: list[Workload] = []
    jobs = 0
    for path in paths:
        workload, report = read_workload(path, columns, throughputs, settings.capacity)
        workloads.append(workload)
        jobs += len(workload)
        if jobs > MAX_JOBS:
            raise UserError(f"{settings.workload} has more than {MAX_JOBS:,} jobs, which is the limit.")
        # Of a folder's files, only those with more to say than their number of jobs get a line.
        if len(paths) == 1 or not report.endswith(f"{path}."):
            log.info(report)
    if len(paths) > 1:
        log.info(f"Read {jobs:,} jobs in {len(paths):,} workloads from {settings.workload}.")
    return workloads


def _files(settings: WorkloadSettings) -> list[Path]:
    """The file, or the tables at and below the folder."""
    if not settings.workload:
        raise UserError("--workload is empty: name a file or a folder.")
    root = Path(settings.workload).expanduser()
    if not root.is_dir():
        return [root]
    throughputs = Path(settings.throughputs or "").expanduser().resolve()
    paths: list[Path] = []
    others: list[Path] = []
    for path in root.rglob("*"):
        hidden = any(part.startswith((".", "~$", "__")) for part in path.relative_to(root).parts)
        if path.is_file() and not hidden and path.resolve() != throughputs:
            is_table = path.suffix.lower() in _SUFFIXES and path.stem.lower() not in ("readme", "license", "licence")
            (paths if is_table else others).append(path)
        if len(paths) + len(others) > _MAX_FILES:
            raise UserError(f"{root} holds more than {_MAX_FILES:,} files, which is the limit.")
    if not paths:
        raise UserError(f"{root} holds no workload: no name ends in {', '.join(_SUFFIXES)}.")
    if others:
        log.info(f"Files in {root} that are not read as workloads: {len(others):,}, such as {min(others).name}.")
    return sorted(paths, key=lambda path: natural_order(str(path)))
