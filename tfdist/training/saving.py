"""The numbered checkpoints of a run: when they are written, which are kept, and which one a launch resumes from."""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfdist.checkpoint import Checkpoint, paths, reader, writer
from tfdist.errors import UserError
from tfdist.training.hooks import Hook, passed
from tfdist.training.run_directory import LEDGER, RunDirectory
from tfdist.training.session import Session
from tfdist.training.system import Report

_RECOVERY_KEPT = 2
_saving = threading.Lock()  # If the loop's thread is stuck, another thread saves the run.


class CheckpointSaverHook(Hook):
    """Saves at the start, on a schedule and at the end, and keeps the newest `max_to_keep` of those.

    In between it saves every `--recovery_secs`, and keeps two of these. It only ever touches files that it wrote.

    Args:
        save_secs: Training seconds between kept checkpoints.
        save_steps: Keep one whenever the global step passes a multiple of this.
        max_to_keep: None keeps them all.
        sidecars: Text files, by name, to write beside a checkpoint and remove with it.
    """

    def __init__(
        self,
        *,
        save_secs: float | None = 600.0,
        save_steps: int | None = None,
        max_to_keep: int | None = 5,
        sidecars: Callable[[Session], Mapping[str, str]] | None = None,
    ) -> None:
        self._save_secs = save_secs
        self._save_steps = save_steps
        self._max_to_keep = max_to_keep and max(max_to_keep, 2)
        self._sidecars = sidecars
        self._is_for_recovery = False  # Whether the last checkpoint that this hook saved was only for recovery.
        self._is_provisional = False

    def after_create_session(self, session: Session) -> None:
        self._first_step = self._saved_step = session.step
        self._saved_seconds, self._is_provisional = session.seconds, False
        if not session.resumed:
            self.save(session, keep=True)

    def after_run(self, session: Session, report: Report) -> None:
        if session.step == self._saved_step:
            return
        seconds = session.seconds
        keep = passed(self._saved_step, session.step, self._save_steps)
        keep |= passed(self._saved_seconds, seconds, self._save_secs)
        if keep or seconds - self._saved_seconds >= session.config.recovery_secs:
            self.save(session, keep)

    def save_for_now(self, session: Session) -> None:
        """Saves before a long wait. `end` saves again, with what the hooks do in between."""
        self.end(session)
        self._is_provisional = session.step != self._first_step

    def end(self, session: Session) -> None:
        keep = self._is_provisional or not session.restarting
        if session.step != self._saved_step or self._is_provisional or (keep and self._is_for_recovery):
            self.save(session, keep)

    def save(self, session: Session, keep: bool) -> None:
        """Writes the numbered checkpoint of this step. Without `keep`, it is only for recovery."""
        self._saved_step, self._saved_seconds, self._is_for_recovery = session.step, session.seconds, not keep
        sidecars: Mapping[str, str] = {}
        with _saving, session._stop.shielded():
            try:
                session.summaries.flush()
                sidecars = self._sidecars(session) if self._sidecars else {}
            finally:
                self._write(session, keep, sidecars)

    def _write(self, session: Session, keep: bool, sidecars: Mapping[str, str]) -> None:
        folder = session.run_dir
        name = session.files.checkpoint(folder / f"{session.system.checkpoint_name}-{session.step}").name
        entries: list[dict[str, Any]] = session.state.get(LEDGER, [])
        written = {sidecar for entry in entries for sidecar in entry["sidecars"]}
        own = [sidecar for sidecar in sidecars if sidecar in written or not (folder / sidecar).exists()]
        entries = [
            *(entry for entry in entries if entry["name"] != name),
            {"name": name, "keep": keep, "sidecars": own},
        ]
        kept = [entry for entry in entries if entry["keep"]][-(self._max_to_keep or len(entries)) :]
        ledger = [entry for entry in entries if entry in kept or entry in entries[-_RECOVERY_KEPT:]]
        session.state[LEDGER] = ledger
        session._remember_hooks(session.step)
        session.save(name)
        for sidecar in own:
            writer.write_text(folder / sidecar, sidecars[sidecar])
        for entry in entries:
            if entry not in ledger:
                session.files.remove_checkpoint(folder / Path(entry["name"]).name)
        for sidecar in written.difference(*(entry["sidecars"] for entry in ledger)):
            (folder / Path(sidecar).name).unlink(missing_ok=True)
        writer.write_state_file(folder, [entry["name"] for entry in ledger])


def newest(directory: RunDirectory, checkpoint_name: str, partition_strategy: Sequence[str] = ()) -> Checkpoint | None:
    """The checkpoint that a launch in this folder resumes from. None only if starting afresh overwrites nothing."""
    writer.finish_interrupted(directory.path)
    present = paths.in_directory(directory.path)
    pattern = re.compile(rf"{re.escape(checkpoint_name)}(\.tfdist\d*)?-\d+")
    numbered = reader.by_age([prefix for prefix in present if pattern.fullmatch(prefix.name)])
    if numbered:
        found = reader.read_first(numbered, partition_strategy)
        for damaged in numbered[: numbered.index(found.path)]:  # Renamed, so that the next launch skips them.
            for path in paths.files_of(damaged):
                path.replace(f"{path}.damaged")
        return found
    if present:
        raise UserError(
            f"{directory.path} holds {present[0].name}, but no {checkpoint_name}-<step> to resume from. Training here "
            "could overwrite it: choose another --run_dir."
        )
    if directory.metrics.exists() and directory.metrics.stat().st_size:
        raise UserError(
            f"{directory.path} holds a run's metrics, but its checkpoints are gone. Put them back, or choose another "
            "--run_dir to start afresh."
        )
    return None
