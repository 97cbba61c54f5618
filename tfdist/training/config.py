"""The flags that every trainer takes."""

import dataclasses
import re
from typing import NamedTuple

from tfdist.cluster.config import ClusterConfig
from tfdist.errors import UserError
from tfdist.settings import ReadingSettings, flag

STAMP = "{stamp}"
_OWN_TAGS = ("return", "return_std", "length", "success_rate", "cut_off", "clip")  # Under episode/ or eval/.


class Places(NamedTuple):
    """Where a run's checkpoints and its TensorBoard events go. `STAMP` in a name stands for the launch time."""

    checkpoints: str
    events: str


def default_folder(command: str, env_name: str) -> str:
    """The folder of a command's run in that environment."""
    return f"runs/{command}/" + re.sub(r"[^\w-]", "_", env_name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingConfig(ClusterConfig, ReadingSettings):
    """Base of a system's settings. Subclass it as a frozen, keyword-only dataclass, with fields made by `flag`."""

    run_dir: str = flag(
        "",
        "Folder for checkpoints, events, flags.txt and metrics.jsonl. Running again in it resumes.",
        per_task=True,
        place=True,
    )
    init_from: str = flag(
        "",
        "Start a new run from the weights of this run or checkpoint, with new counters and a new optimiser.",
        per_task=True,
        place=True,
    )
    partition_strategy: tuple[str, ...] = flag(
        (),
        "mod or div, or NAME=mod,...: how TF1 looked up the rows of partitioned variables, for --init_from or a TF1 "
        "folder. By default the checkpoint's graph tells, or else their names.",
        per_task=True,
    )
    seed: int = flag(0, "Seeds the weights, the environments and all sampling.", minimum=0, maximum=2**32 - 1)
    max_seconds: float | None = flag(
        None, "Save and stop after training for this long, counted from this launch.", minimum=0, per_task=True
    )
    kernels: str = flag(
        "auto",
        "On a CPU, use tfdist's own kernels for the layers where they are faster, or only TensorFlow's. bfloat16 is "
        "like auto, but a network with convolutions learns faster, at a lower precision. It needs AVX512-BF16.",
        choices=("auto", "tensorflow", "bfloat16"),
    )
    recovery_secs: float = flag(
        20.0, "Seconds between the checkpoints that a lost ps or chief goes back to.", above=0, per_task=True, kept=True
    )
    eval_every: int = flag(
        0,
        "Environment steps between evaluations, which write eval/return and keep the checkpoint `best`. 0 is never.",
        minimum=0,
        per_task=True,
        kept=True,
    )
    eval_episodes: int = flag(10, "Episodes of each evaluation.", minimum=1, per_task=True, kept=True)
    eval_clip: bool = flag(
        True, "Show a clip of each evaluation in TensorBoard, if the environment can draw.", per_task=True, kept=True
    )
    log_info: tuple[str, ...] = flag(
        (),
        "Keys of an episode's last info, whose means become the tags episode/KEY and eval/KEY.",
        per_task=True,
        kept=True,
    )
    profile_step: int | None = flag(
        None, "From this step, record a second of every task for TensorBoard's profiler.", minimum=0, per_task=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.log_info, str):
            raise UserError(f"log_info is a tuple of keys: write ({self.log_info!r},)")
        if taken := [key for key in self.log_info if key in _OWN_TAGS]:
            raise UserError(f"--log_info={taken[0]}: tfdist has a tag of that name. Give the info's key another one.")

    @property
    def names_its_folder(self) -> bool:
        """Whether the user chose the run's folder, as opposed to leaving it to the command."""
        return bool(self.run_dir)

    def memory_needs(self) -> dict[str, int]:
        """The least bytes, over all workers, of each large thing, under a description that names its flags.

        It is asked before `configure`, when shapes may still be empty, and after it.
        """
        return {}

    def default_places(self, command: str) -> Places:
        """Where a run goes without `--run_dir`."""
        return Places(f"runs/{command}", f"runs/{command}")
