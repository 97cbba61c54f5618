"""The folder that a run lives in, and the lock that keeps a second trainer out of it."""

import contextlib
import dataclasses
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tfdist.checkpoint.writing import write_text
from tfdist.errors import UserError
from tfdist.settings.flagfiles import flag_line
from tfdist.training.config import STAMP, Places, TrainingConfig

METRICS, EVALUATIONS = "metrics.jsonl", "evaluations.jsonl"
_LOCK = ".lock"
_UNFINISHED = ".unfinished"
_EVENTS_LINK = "events"
_LOCK_PATIENCE_SECONDS = 2.0  # The children of a killed trainer hold its lock for a moment longer.


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    """Where checkpoints, `flags.txt` and `metrics.jsonl` go, and where the events go."""

    path: Path
    events: Path

    @property
    def metrics(self) -> Path:
        return self.path / METRICS

    def mark_finished(self) -> None:
        """After this, the same command line starts a new time-stamped run."""
        (self.path / _UNFINISHED).unlink(missing_ok=True)


def places(command: str, config: TrainingConfig) -> Places:
    """Where the run goes, before any time stamp is filled in."""
    return Places(config.run_dir, config.run_dir) if config.run_dir else config.default_places(command)


@contextlib.contextmanager
def claim(command: str, config: TrainingConfig) -> Iterator[RunDirectory]:
    """Finds or makes the run's folder, and locks it."""
    folders = places(command, config)
    stamped = STAMP in folders.checkpoints and not config.run_dir
    shared = sorted(name for name, info in config.flags().items() if name in config.given and not info.per_task)
    job = "\n".join([command, *(flag_line(name, getattr(config, name)) for name in shared)])
    if stamped:
        stamp = _unfinished_stamp(folders.checkpoints, job) or new_stamp(folders.checkpoints)
        folders = Places(*(folder.replace(STAMP, stamp) for folder in folders))
    path, events = (Path(folder).expanduser() for folder in folders)
    link = path / _EVENTS_LINK
    if config.run_dir and link.is_symlink() and link.is_dir():
        events = link.resolve()
    with contextlib.ExitStack() as stack:
        try:
            for directory in (path, events):
                directory.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((path / _LOCK).open("a+"))
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise UserError(f"cannot use {error.filename} for the run: {cause}") from None
        if not _acquire(lock, _LOCK_PATIENCE_SECONDS):
            raise UserError(f"another trainer is running in {path}. Stop it, or choose another --run_dir.")
        if stamped:
            write_text(path / _UNFINISHED, job)
            with contextlib.suppress(OSError):  # So that `--run_dir` continues the same curves.
                link.symlink_to(os.path.relpath(events, path))
        yield RunDirectory(path, events)


def _acquire(lock: IO[str], patience: float) -> bool:
    deadline = time.monotonic() + patience
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
        else:
            return True


def _unfinished_stamp(pattern: str, job: str) -> str | None:
    """The newest run that the same flags began, that did not reach its end, and that nobody is training."""
    before, after = Path(pattern).name.split(STAMP)
    for marker in sorted(Path(pattern).parent.glob(f"{before}*{after}/{_UNFINISHED}"), reverse=True):
        # NFS grants an exclusive lock only on a file that is open for writing.
        with contextlib.suppress(OSError), marker.with_name(_LOCK).open("a") as lock:
            if marker.read_text(encoding="utf-8") == job and _acquire(lock, patience=0):
                return marker.parent.name.removeprefix(before).removesuffix(after)
    return None


def new_stamp(pattern: str) -> str:
    """The time, as soon as no folder of that pattern has it."""
    while Path(pattern.replace(STAMP, stamp := time.strftime("%Y%m%d-%H%M%S"))).exists():
        time.sleep(0.2)
    return stamp
