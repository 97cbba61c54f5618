"""The flags of `tfdist dl2_compare`."""

import dataclasses

from tfdist.dl2.config import MAX_SEED, MAX_TRACES, PolicySettings
from tfdist.settings import flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareConfig(PolicySettings):
    """A comparison of schedulers. The window and network flags matter only for a checkpoint of the original."""

    trace: str | None = flag(None, "Your own workload, as CSV or JSON. Without it, generated traces.")
    checkpoint: str | None = flag(None, "A policy to run beside the baselines. A run's folder means its best.")
    val_dataset: int = flag(10, "How many traces to generate.", minimum=1, maximum=MAX_TRACES)
    seed: int = flag(9973, "Seeds the traces and all sampling.", minimum=0, maximum=MAX_SEED, aliases=("np_seed",))
    json: bool = flag(False, "Print JSON in place of the table.")
    plot: str | None = flag(None, "Draw the JCTs and the cluster's use into this image file.")
