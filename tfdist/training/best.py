"""Keeping the best checkpoint of a run."""

import contextlib
from collections.abc import Callable
from typing import Any

from tfdist.checkpoint import Checkpoint, reading
from tfdist.nn.layout import Arrays
from tfdist.training.hooks import Hook
from tfdist.training.own_files import LEDGER
from tfdist.training.session import Report, Session


class KeepBestHook(Hook):
    """Saves `name` whenever it is offered a better rank than the file on disk has.

    The file decides, not the session's state: after a crash it can be newer than the checkpoint that the run resumes
    from. A rank is a number, or a list of numbers that is compared in order.

    Args:
        name: The checkpoint's name in the run's folder.
        key: The entry of its state that holds its rank.
        beats: Compares a new rank with the best, such as `operator.gt`.
        rank: Gives each step's rank. Without it, another hook calls `offer`.
        rank_of_file: For a stored rank that may be out of date, or None if the file has none.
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
        self._snapshot: Checkpoint | None = None
        self.best: Any = None

    def after_create_session(self, session: Session) -> None:
        with contextlib.suppress(reading.DamagedError):  # Or absent.
            self.best = self._rank_of_file(reading.read(session.files.checkpoint(session.run_dir / self._name)))

    def before_run(self, session: Session) -> None:
        self._save_if_due(session)

    def after_run(self, session: Session, report: Report) -> None:
        if self._rank:
            self.offer(session, self._rank(report))

    def end(self, session: Session) -> None:
        self._save_if_due(session)

    def offer(self, session: Session, rank: Any, snapshot: Checkpoint | None = None) -> None:
        """Keeps the snapshot, or else the current weights, if `rank` is the best so far."""
        if self.best is None or self._beats(rank, self.best):
            self.best, self._is_unsaved = rank, True
            self._snapshot = snapshot and snapshot.replace(state={**snapshot.state, self._key: rank})
            self._save_if_due(session)

    def _save_if_due(self, session: Session) -> None:
        # Not before the first numbered checkpoint: a folder that held nothing but the best could not be resumed.
        if self._is_unsaved and (session.resumed or LEDGER in session.state):
            self._is_unsaved = False
            session.state[self._key] = self.best
            session.save(self._name, self._select, self._snapshot)
