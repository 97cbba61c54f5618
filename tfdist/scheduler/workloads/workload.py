"""A workload: which jobs are submitted when, and how fast they run."""

import dataclasses
from collections.abc import Mapping, Sequence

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
