"""What an algorithm tells the runtime."""

import abc
import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import tensorflow as tf

from tfdist.checkpoint import Checkpoint
from tfdist.cluster.groups import Group
from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.nn.layout import Arrays, Params
from tfdist.settings import Sources, registry
from tfdist.training.config import TrainingConfig
from tfdist.training.hooks import Hook
from tfdist.training.session import Report, Session

C = TypeVar("C", bound=TrainingConfig)


class System(abc.ABC, Generic[C]):
    """An algorithm, as the chief sees it: its shared variables, and how to take one step of training.

    A subclass must give `name`, `worker_class`, `groups` and `step`. Saving, summaries, stopping and recovery belong to
    the loop, which uses a system in this order:

        checkpoint = the run's newest, or that of --init_from, or warm_start(config)
        system = System(configure(derive(config, checkpoint, sources), checkpoint))
        variables = groups(system.config), with the values of system.restore(checkpoint) if there is a checkpoint
        every worker builds a worker_class
        until last_step, a hook's request or a signal:
            before_run of every hook; report = system.step(session); after_run of every hook
        end of every hook; save checkpoint_arrays(...)

    All of that starts again in a new process whenever a task is lost or comes back. So an attribute of a system lasts
    no longer than that: keep what must outlive it in `session.state`.

    Attributes:
        name: The command's name, stored in checkpoints.
        config_class: Its settings.
        worker_class: What runs in each worker's process.
        checkpoint_name: Numbered checkpoints are `<checkpoint_name>-<step>`.
        iterations: Each step is long and has its own line of metrics, under its index from 0.
        summary_secs: Otherwise, the training time between summaries and between lines of metrics.
        step_rate_tag: The TensorBoard tag of global steps per second.
        state_types: The types of the entries of `session.state` that it reads. A checkpoint with others is refused.
        config: This run's settings, after `configure`.
    """

    name: ClassVar[str]
    config_class: ClassVar[type[Any]] = TrainingConfig
    worker_class: ClassVar[type[Worker[Any]]]
    checkpoint_name: ClassVar[str] = "model.ckpt"
    iterations: ClassVar[bool] = False
    summary_secs: ClassVar[float] = 10.0
    step_rate_tag: ClassVar[str] = "global_step/sec"
    state_types: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        """Defines the flags of a script's system at once, because `app.run` parses before it calls the script."""
        super().__init_subclass__(**options)
        if not cls.__module__.startswith("tfdist."):
            # Settings that are only ever built in Python may have annotations that no flag can have.
            with contextlib.suppress(NameError, TypeError):
                registry.define(cls.config_class, sys.argv[0] if cls.__module__ == "__main__" else cls.__module__)

    def __init__(self, config: C) -> None:
        self.config = config

    @classmethod
    def check(cls, config: C) -> None:
        """Raises `UserError` for a mistake that can be found before the run has a folder and a cluster."""

    @classmethod
    def imported(cls, path: str, sources: Sources[C]) -> Checkpoint | None:
        """The file of `--init_from` as a checkpoint, if another library saved it in a format that this system reads."""
        return None

    @classmethod
    def warm_start(cls, config: C) -> Checkpoint | None:
        """The checkpoint to start from while the run has none of its own. With None, `groups` gives the weights."""
        return None

    @classmethod
    def with_preset(cls, sources: Sources[C], checkpoint: Checkpoint | None) -> Sources[C]:
        """Adds, by `sources.preferring`, flags that count as the user's choice, and so are written to `flags.txt`."""
        return sources

    @classmethod
    def derive(cls, config: C, checkpoint: Checkpoint | None, sources: Sources[C]) -> C:
        """Fills in, by `sources.fill`, the defaults that follow from other flags, the environment or the checkpoint."""
        return config

    @classmethod
    def configure(cls, config: C, checkpoint: Checkpoint | None) -> C:
        """Completes the settings from the checkpoint's shapes or the environment.

        It runs on the chief alone. The result becomes `self.config`, goes to every worker and is stored in checkpoints.
        Raise `UserError` for settings that cannot work.
        """
        return config

    @classmethod
    @abc.abstractmethod
    def groups(cls, config: C) -> Sequence[Group]:
        """The variables that live on the parameter servers, with their initial values and optimisers.

        Every worker calls this too, to lay out its replicas, so names and shapes must follow from `config` alone.
        """

    @classmethod
    def undivided_memory(cls, config: C) -> dict[str, int]:
        """Like the settings' `memory_needs`, for what one machine must hold whole, however many there are."""
        return {}

    def measured_weights(self) -> Arrays:
        """Initial values that take play or data to find, in place of those in `groups`. Only a fresh run asks."""
        return {}

    @classmethod
    def new_worker(cls, config: C, context: WorkerContext) -> Worker[Any]:
        """Builds a `worker_class`, in the worker's process. Override it to give the worker more arguments."""
        return cls.worker_class(config, context)

    def restore(self, checkpoint: Checkpoint, resuming: bool) -> Checkpoint:
        """Translates a checkpoint into today's names, and sets the counters that an old one implies.

        Every weight must then be present; optimiser state that is absent starts afresh. A warm start (`resuming` is
        False) arrives with its counters at zero, and a TF1 folder's checkpoint with its `global_step` as `step`.
        """
        return checkpoint

    def check_start(self, start: Checkpoint) -> None:
        """Raises `UserError` for a mistake that only shows with the weights. It runs before a launch's first step."""

    def checkpoint_arrays(self, session: Session, arrays: Arrays) -> Arrays:
        """What a checkpoint stores, given every shared variable. Add the counters that an old reader expects."""
        return arrays

    @property
    def last_step(self) -> int | None:
        """The global step at which the run is finished, over all launches. With None, a hook or a signal ends it."""
        return None

    def scheduled_rate(self, step: int, state: Mapping[str, Any]) -> float | None:
        """The learning rate at a global step, if it has a schedule. A resume with changed settings reports it."""
        return None

    def scheduled(self, step: int) -> dict[str, float]:
        """The values at a global step of the settings that the user gave as functions. They become tags `train/...`."""
        return {}

    def hooks(self) -> Sequence[Hook]:
        """Hooks that run before the caller's. A `CheckpointSaverHook` among them replaces the default one."""
        return ()

    @abc.abstractmethod
    def step(self, session: Session) -> Report:
        """Sends out some work, waits for it, and says what came of it.

        A synchronous step calls `session.submit` for each unit and `session.wait` for them all. An asynchronous one
        takes a single result from `session.stream`. Hooks run only between steps, so a step should last seconds at
        most, or have `iterations` set.

        A signal or a lost task can end a step inside any call to the session. The run is then saved as it stands, with
        the updates that had reached the ps. So change `session.state` only once the last result is in.

        Returns:
            The report, from which the loop advances `session.step` and `session.env_steps` and writes summaries.
        """

    @classmethod
    def evaluate(
        cls, checkpoint: Checkpoint, episodes: int, record: Callable[[np.ndarray], None] | None = None
    ) -> Mapping[str, float]:
        """Override this to support `--eval_every` and `evaluate`. It runs beside the training, on a copy.

        Args:
            checkpoint: Its `arrays` and `settings` are what a save would have written.
            episodes: How many to play.
            record: If given, it takes a uint8 RGB image of each step for a clip, and raises once it has enough.

        Returns:
            Numbers for the tags `eval/...`. The `return`, or else the first, chooses the best checkpoint: by its
            highest value, or its lowest if it is named as a loss, an error, a JCT or a makespan.
        """
        raise NotImplementedError

    @classmethod
    def serving(cls, checkpoint: Checkpoint) -> tuple[Callable[..., Params], Mapping[str, tf.TensorSpec]]:
        """Override this to support `export`.

        Returns:
            `function(weights, **inputs)`, which gives named outputs in TensorFlow ops only, and each input's spec.
        """
        raise NotImplementedError

    @classmethod
    def graph(cls, checkpoint: Checkpoint) -> tf.Graph | None:
        """The network, for TensorBoard's Graphs tab."""
        return None

    def evaluation_command(self, run_dir: str) -> str | None:
        """The command that the end of a run suggests for trying the result."""
        return None
