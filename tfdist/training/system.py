"""What an algorithm tells the runtime."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from tfdist.checkpoint import Checkpoint
from tfdist.cluster.groups import Group
from tfdist.cluster.worker import Worker
from tfdist.nn.layout import Arrays
from tfdist.training.config import TrainingConfig

if TYPE_CHECKING:
    from tfdist.training.hooks import Hook
    from tfdist.training.session import Session

C = TypeVar("C", bound=TrainingConfig)


@dataclasses.dataclass(frozen=True)
class Report:
    """What one `System.step` did.

    Attributes:
        steps: How far the global step advances.
        env_steps: Agent decisions taken.
        scalars: Values by TensorBoard tag. Unless the system has `iterations`, they are averaged over about 10 s.
        extras: Values for `metrics.jsonl` and the progress bar only; the latest counts.
        data: Anything else that the system's own hooks need.
    """

    steps: int = 1
    env_steps: int = 0
    scalars: Mapping[str, float] = dataclasses.field(default_factory=dict)
    extras: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    data: Any = None


class System(abc.ABC, Generic[C]):
    """An algorithm, as the chief sees it: its variables, and how to take a step.

    The chief's process is replaced whenever a task is lost or comes back. Keep whatever must outlive that in
    `session.state`, and change it only once a step's results are all in, since a step can be abandoned half way.

    Attributes:
        name: The command's name, stored in checkpoints.
        config_class: Its settings.
        worker_class: What runs in each worker's process.
        checkpoint_name: Numbered checkpoints are `<checkpoint_name>-<step>`.
        iterations: Each step is long and has its own line of metrics, under its index from 0.
        summary_secs: Otherwise, the training time between summaries and between lines of metrics.
        step_rate_tag: The TensorBoard tag of global steps per second.
        config: This run's settings, after `configure`.
    """

    name: ClassVar[str]
    config_class: ClassVar[type[Any]] = TrainingConfig
    worker_class: ClassVar[type[Worker[Any]]]
    checkpoint_name: ClassVar[str] = "model.ckpt"
    iterations: ClassVar[bool] = False
    summary_secs: ClassVar[float] = 10.0
    step_rate_tag: ClassVar[str] = "global_step/sec"

    def __init__(self, config: C) -> None:
        self.config = config

    @classmethod
    def warm_start(cls, config: C) -> Checkpoint | None:
        """The checkpoint to start from while the run has none of its own."""
        return None

    @classmethod
    def configure(cls, config: C, checkpoint: Checkpoint | None) -> C:
        """Completes the settings from the checkpoint's shapes or the environment. Every worker gets the result."""
        return config

    @classmethod
    @abc.abstractmethod
    def groups(cls, config: C) -> Sequence[Group]:
        """The shared variables with their initial values. Workers call this too, for the names and shapes."""

    def restore(self, checkpoint: Checkpoint, resuming: bool) -> Checkpoint:
        """Translates a checkpoint into today's names, and sets the counters that an old one implies.

        Every weight must then be present; optimiser state that is absent starts afresh. A warm start (`resuming` is
        False) arrives with its counters at zero.
        """
        return checkpoint

    def checkpoint_arrays(self, session: Session, arrays: Arrays) -> Arrays:
        """What a checkpoint stores, given every shared variable. Add the counters that an old reader expects."""
        return arrays

    @property
    def last_step(self) -> int | None:
        """The global step at which the run is finished."""
        return None

    def hooks(self) -> Sequence[Hook]:
        """The system's own hooks. A `CheckpointSaverHook` among them replaces the default one."""
        return ()

    @abc.abstractmethod
    def step(self, session: Session) -> Report:
        """Sends out some work, waits for it, and says what came of it."""

    def evaluation_command(self, run_dir: str) -> str | None:
        """The command that the end of a run suggests for trying the result."""
        return None
