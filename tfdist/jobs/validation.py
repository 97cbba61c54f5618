"""Keeping the policy with the lowest job completion time (JCT) in validation, and finding it again."""

import abc
import math
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfdist.checkpoint import Checkpoint, paths, reader
from tfdist.console import show
from tfdist.settings import ReadingSettings
from tfdist.training.hooks.best import KeepBestHook, comparable
from tfdist.training.session import Session
from tfdist.training.system import Report

BEST = "best"
JCT = "validation_jct"


def read_best(path: str, settings: ReadingSettings, avoid: str | tuple[str, ...] = ()) -> Checkpoint:
    """Reads a checkpoint. A folder means its best, or else its newest whose name does not start with `avoid`."""
    prefixes = paths.find(path)
    if Path(path).expanduser().is_dir():
        best = [prefix for prefix in prefixes if prefix.name == BEST]
        prefixes = best or [prefix for prefix in prefixes if not prefix.name.startswith(avoid)] or prefixes
    return reader.read_first(prefixes).read_as(settings.rename, settings.ignore_unused)


class BestJCTHook(KeepBestHook, abc.ABC):
    """Validates when that is due and at the end, and keeps the policy with the lowest JCT on the present task.

    `task` holds the settings that describe the cluster and its jobs, by name.
    """

    _jct_format = "{:.3f}"

    def __init__(self, task: Mapping[str, Any]) -> None:
        super().__init__(BEST, JCT, operator.lt, rank_of_file=self._present_jct)
        self._task = task
        self._unwritten: dict[str, float] = {}

    @abc.abstractmethod
    def _is_due(self, before: int, step: int) -> bool:
        """Whether to validate at `step`, which the run has reached from `before`."""

    @abc.abstractmethod
    def _validate(self, session: Session) -> Any:
        """Plays the validation workloads, and calls `_record`."""

    @abc.abstractmethod
    def _jct_of(self, best: Checkpoint) -> float:
        """The JCT of a saved policy on the present validation workloads."""

    def after_create_session(self, session: Session) -> None:
        self._validated_step = session.step
        super().after_create_session(session)

    def before_run(self, session: Session) -> None:
        super().before_run(session)
        self._write_line(session)

    def after_run(self, session: Session, report: Report) -> None:
        is_last = session.step >= session.config.tot_num_steps
        if report.steps and (is_last or self._is_due(session.step - report.steps, session.step)):
            self._validated_step = session.step
            self._validate(session)
            self._write_line(session)

    def end(self, session: Session) -> None:
        if session.finished and session.step > self._validated_step:
            self._validate(session)
        self._write_line(session)
        super().end(session)
        if session.finished and self.best not in (None, math.inf):
            path = session.files.checkpoint(session.run_dir / BEST)
            show(f"The best validation JCT is {self._jct_format.format(self.best)}, saved as {path}.")

    def _record(self, session: Session, jct: float) -> None:
        # The line of step 0 waits for the first checkpoint, since a folder with nothing but metrics cannot be resumed.
        self.offer(session, jct)
        self._unwritten = {"val_jct": jct, "best_val_jct": self.best}

    def _write_line(self, session: Session) -> None:
        if self._unwritten:
            counters = {"env_steps": session.env_steps, "seconds": round(session.seconds, 3)}
            session.summaries.write_line(counters | self._unwritten)
            self._unwritten = {}

    def _present_jct(self, best: Checkpoint) -> float | None:
        """The saved policy's JCT, or None if it was chosen on another task. Then the next validation replaces it."""
        jct, stored = self._jct_of(best), {**self._task, **best.settings}
        is_changed = any(
            comparable(name, stored[name]) != comparable(name, value) for name, value in self._task.items()
        )
        # A workload that has only moved to another folder still gives the stored JCT.
        return None if is_changed and not math.isclose(jct, best.state[JCT]) else jct
