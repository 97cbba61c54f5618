"""A workload, which says which jobs are submitted when and how fast they run, and how the flags lead to some."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfdist.console import log
from tfdist.errors import UserError
from tfdist.scheduler.config import GENERATED, MAX_JOBS, WorkloadSettings
from tfdist.tables.text import natural_order

# Iterations a second, by model and then by number of GPUs.
Throughputs = Mapping[str, Mapping[int, float]]


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """One entry for each job, in order of submission. That is the "job order" that breaks every tie.

    Attributes:
        name: What reports call it.
        ids: The jobs' names.
        submit_times: Seconds since round 0.
        gpus: What each job requests.
        models: A job whose model is in `throughputs` may run on any count there. Any other keeps its request.
        lengths: Iterations for a job with a table; for any other, seconds.
    """

    name: str
    ids: Sequence[str]
    submit_times: np.ndarray
    gpus: np.ndarray
    models: Sequence[str]
    lengths: np.ndarray
    throughputs: Throughputs

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def elastic(self) -> bool:
        """Whether any job has a table."""
        return not self.throughputs.keys().isdisjoint(self.models)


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


# A generated workload, for users without data, is a working day of five invented models that keeps 64 GPUs busy.
_JOBS = 120
_DAY_SECONDS = 8 * 3600
_GPUS_PER_NODE = 4


class _JobKind(NamedTuple):
    """A kind of job.

    Attributes:
        share: Of all jobs.
        gpu_hours: The median job's time on one GPU.
        compute_seconds: One iteration's arithmetic on one GPU.
        sync_seconds: One iteration's all-reduce among many GPUs of one node. Across nodes it takes twice as long.
        most_gpus: Beyond this, a GPU's part of the batch is too small.
        requests: What users ask for.
    """

    share: float
    gpu_hours: float
    compute_seconds: float
    sync_seconds: float
    most_gpus: int
    requests: tuple[int, ...]


_MODELS = {
    "probe": _JobKind(0.35, 0.08, 0.05, 0.02, 2, (1,)),
    "classifier": _JobKind(0.30, 0.8, 0.4, 0.02, 16, (1, 2, 4)),
    "ranker": _JobKind(0.15, 2.0, 0.3, 0.06, 8, (2, 4, 8)),
    "translator": _JobKind(0.15, 8.0, 2.0, 0.06, 32, (4, 8, 16)),
    "pretraining": _JobKind(0.05, 60.0, 12.0, 0.1, 64, (16, 32)),
}


def generated_throughputs() -> Throughputs:
    """Data-parallel training at a fixed batch size, with a ring all-reduce."""

    def iterations_per_second(model: _JobKind, gpus: int) -> float:
        sync = model.sync_seconds * (gpus - 1) / gpus * (2 if gpus > _GPUS_PER_NODE else 1)
        return 1 / (model.compute_seconds / gpus + sync)

    return {
        name: {gpus: iterations_per_second(model, gpus) for gpus in range(1, model.most_gpus + 1)}
        for name, model in _MODELS.items()
    }


def generate_workload(rng: np.random.Generator, capacity: int, name: str = "generated") -> Workload:
    """Draws jobs that arrive at random and whose lengths vary log-normally. No request is above `capacity`."""
    names = rng.choice(list(_MODELS), _JOBS, p=[model.share for model in _MODELS.values()]).tolist()
    models = [_MODELS[name] for name in names]
    medians = np.array([3600 * model.gpu_hours / model.compute_seconds for model in models])
    return Workload(
        name=name,
        ids=[f"{name}-{number}" for number, name in enumerate(names)],
        submit_times=np.sort(rng.integers(_DAY_SECONDS, size=_JOBS)).astype(np.float64),
        gpus=np.minimum([rng.choice(model.requests) for model in models], capacity),
        models=names,
        lengths=np.ceil(medians * rng.lognormal(0.0, 0.5, _JOBS)),
        throughputs=generated_throughputs(),
    )
