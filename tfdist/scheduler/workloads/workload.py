"""A workload, which says which jobs are submitted when and how fast they run, and a generator of made-up ones."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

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
