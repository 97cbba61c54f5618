"""Keeping the best checkpoint of a run."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from tfdist.checkpoint import Checkpoint, paths, reader
from tfdist.console import log
from tfdist.nn.layout import Arrays
from tfdist.training.hooks import Hook
from tfdist.training.run_directory import LEDGER
from tfdist.training.session import Report, Session

# The settings that say what is played. Scores from before and after a change to one of them cannot be compared.
_TASK = (
    *("env_name", "env_type", "env_kwargs", "env_wrappers", "atari_protocol", "noop_max", "random_start"),
    *("action_repeat", "lab_actions", "map", "difficulty", "agent_race", "bot_race", "step_mul"),
    *("max_agent_steps", "max_distance"),
)
_COSTS = {"jct", "makespan", "loss", "error"}
_NEGATIONS = {"neg", "negative", "minus"}


def lower_is_better(tag: str) -> bool:
    """Whether a figure of that name is a cost, such as `val_jct` or `train/PolicyLoss`."""
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", tag)}
    return bool(words & _COSTS and not words & _NEGATIONS)


def comparable(name: str, value: Any) -> str:
    """A setting's value as text that is equal for equal values, also after a trip through a checkpoint."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        value = json.loads(value or "{}") if name.endswith("env_kwargs") else value
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, sort_keys=True)


def is_same_task(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two sets of settings play the same thing."""
    one, other = _as_evaluated(one), _as_evaluated(other)
    shared = (name for name in _TASK if name in one and name in other)
    return all(comparable(name, one[name]) == comparable(name, other[name]) for name in shared)


def _as_evaluated(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings with `--eval_env_kwargs` laid over `--env_kwargs`, since only that variant is scored."""
    with contextlib.suppress(KeyError, ValueError, TypeError, RecursionError):
        merged = json.loads(settings["env_kwargs"] or "{}") | json.loads(settings["eval_env_kwargs"])
        return {**settings, "env_kwargs": json.dumps(merged)}
    return settings


class KeepBestHook(Hook):
    """Saves `name` whenever it is offered a better rank than the file on disk has.

    The file decides, not the session's state: after a crash it can be newer than the checkpoint that the run resumes
    from. A rank is a number, or a list of numbers that is compared in order.

    The file belongs to the present task. That of an earlier one moves to `name.task1`, and so on, and comes back if
    the run returns to that task.

    Args:
        name: The checkpoint's name in the run's folder.
        key: The entry of its state that holds its rank.
        beats: Compares a new rank with the best, such as `operator.gt`.
        rank: Gives each step's rank. Without it, another hook calls `offer`.
        rank_of_file: Works out the rank of a stored checkpoint, or None if it has none. By default it reads `key`.
        select: Makes what is saved out of the run's arrays.

    Attributes:
        best: The best rank so far, or None.
    """

    def __init__(
        self,
        name: str,
        key: str,
        beats: Callable[[Any, Any], bool],
        *,
        rank: Callable[[Report], Any] | None = None,
        rank_of_file: Callable[[Checkpoint], Any] | None = None,
        select: Callable[[Arrays], Arrays] | None = None,
    ) -> None:
        self._name = name
        self._key = key
        self._beats = beats
        self._rank = rank
        self._rank_of_file = rank_of_file or (lambda checkpoint: checkpoint.state.get(key))
        self._select = select
        self._is_unsaved = False
        self._is_of_another_task = False  # Whether the file on disk is.
        self._snapshot: Checkpoint | None = None
        self.best: Any = None

    def after_create_session(self, session: Session) -> None:
        if stored := self.on_disk(session):
            if is_same_task(stored.settings, session.config.as_dict()):
                self.measured_again(stored, self._rank_of_file(stored))
            else:
                self._is_of_another_task = True

    def before_run(self, session: Session) -> None:
        self._save_if_due(session)

    def after_run(self, session: Session, report: Report) -> None:
        if self._rank:
            self.offer(session, self._rank(report))

    def end(self, session: Session) -> None:
        self._save_if_due(session)

    def on_disk(self, session: Session, name: str = "") -> Checkpoint | None:
        """The checkpoint of that name that this run has written, if there is a whole one."""
        with contextlib.suppress(reader.DamagedError):
            return reader.read(session.files.checkpoint(session.run_dir / (name or self._name)))
        return None

    def measured_again(self, stored: Checkpoint, rank: Any) -> None:
        """Takes the file's rank under today's settings. If that is not the stored one, the task has changed."""
        self.best, self._is_of_another_task = rank, rank != stored.state.get(self._key)

    def offer(self, session: Session, rank: Any, snapshot: Checkpoint | None = None) -> None:
        """Keeps the snapshot, or else the current weights, if `rank` is the best so far."""
        # A tie goes to the weights that were trained on this task.
        wins_a_tie = self._is_of_another_task and rank == self.best
        if self.best is None and self._is_of_another_task and (earlier := self._set_aside_for_this_task(session)):
            self.best, self._snapshot, self._is_unsaved = self._rank_of_file(earlier), earlier, True
        if self.best is None or wins_a_tie or self._beats(rank, self.best):
            self.best, self._is_unsaved = rank, True
            self._snapshot = snapshot and snapshot.replace(state={**snapshot.state, self._key: rank})
        self._save_if_due(session)

    def _save_if_due(self, session: Session) -> None:
        # Not before the first numbered checkpoint: a folder that held nothing but the best could not be resumed.
        if self._is_unsaved and (session.resumed or LEDGER in session.state):
            if self._is_of_another_task and (stored := self.on_disk(session)):
                session.save(name := self._names_aside(session)[-1], snapshot=stored)
                log.info(f"The task has changed. The checkpoint {self._name} of the earlier one is kept as {name}.")
            self._is_unsaved = self._is_of_another_task = False
            session.state[self._key] = self.best
            session.save(self._name, self._select, self._snapshot)

    def _names_aside(self, session: Session) -> list[str]:
        """The names of earlier tasks' files, and then a free one. They have no dash, which would make them steps."""
        names = []
        for number in itertools.count(1):
            names.append(f"{self._name}.task{number}")
            if not paths.files_of(session.run_dir / names[-1]):
                break
        return names

    def _set_aside_for_this_task(self, session: Session) -> Checkpoint | None:
        files = filter(None, (self.on_disk(session, name) for name in reversed(self._names_aside(session))))
        return next((file for file in files if is_same_task(file.settings, session.config.as_dict())), None)
