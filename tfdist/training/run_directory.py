"""The folder that a run lives in: finding it, locking it against a second trainer, and knowing the run's own files."""

import contextlib
import dataclasses
import fcntl
import itertools
import os
import time
import uuid
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from tfdist.checkpoint import paths, reader, writer
from tfdist.checkpoint.writer import write_text
from tfdist.console import log
from tfdist.errors import UserError
from tfdist.training.config import STAMP, Places, TrainingConfig

METRICS, EVALUATIONS = "metrics.jsonl", "evaluations.jsonl"
# Keys of the state: the numbered checkpoints that the run keeps, its id, and the text files that it has written.
LEDGER = "tfdist/saved"
_RUN = "tfdist/run"
_TEXTS = "tfdist/texts"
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
def claim(command: str, config: TrainingConfig, flags: Sequence[str]) -> Iterator[RunDirectory]:
    """Finds or makes the run's folder, and locks it. The same `flags` find an unfinished time-stamped run again."""
    folders = places(command, config)
    stamped = STAMP in folders.checkpoints and not config.run_dir
    job = "\n".join([command, *flags])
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


class OwnFiles:
    """Knows which files the run has written, which are the only ones that it ever replaces or removes.

    If someone else's file has a name that the run wants, the run's own gets `.tfdist` in its name.

    Attributes:
        run_id: Stored in the state of every checkpoint.
        began_unmarked: Whether a tfdist that stored no id began the run, whose files of that time are its own too.
    """

    def __init__(self, run_dir: Path, command: str, state: dict[str, Any], resumed: bool) -> None:
        self._run_dir = run_dir
        self._command = command
        self._state = state
        self._announced: set[Path] = set()
        # Until a resumed run has stored its id, each launch must arrive at the same one.
        adopted = f"adopted-{zlib.crc32(bytes(run_dir.resolve())):08x}"
        self.run_id: str = state.setdefault(_RUN, adopted if resumed else uuid.uuid4().hex[:12])
        self.began_unmarked: bool = state.get("tfdist/began_unmarked", False)

    def wrote(self, prefix: Path) -> bool:
        """Whether the run wrote that checkpoint."""
        header = reader.read_header(prefix)
        if header.get("command") != self._command:
            return False
        run_id = header["state"].get(_RUN)
        return run_id == self.run_id or (run_id is None and self.began_unmarked)

    def checkpoint(self, prefix: Path) -> Path:
        """The prefix under which the run keeps the checkpoint that it would call `prefix`."""
        numbered = paths.step_of(prefix) is not None
        stem, dash, step = prefix.name.rpartition("-") if numbered else (prefix.name, "", "")
        names = (prefix.with_name(f"{stem}{mark}{dash}{step}") for mark in _marks())
        return self._announce(prefix, next(name for name in names if not paths.files_of(name) or self.wrote(name)))

    def remove_checkpoint(self, prefix: Path) -> None:
        """Removes it if it is the run's. The index goes first, so that a kill leaves nothing that looks whole."""
        if self.wrote(prefix):
            for suffix in (writer.INDEX, writer.DATA):
                Path(f"{prefix}{suffix}").unlink(missing_ok=True)

    def text(self, path: Path, content: str | None = None) -> Path:
        """Where the run keeps the small file that it would call `path`. One that has this content already will do."""

        def is_free(target: Path) -> bool:
            is_own = self.began_unmarked or os.path.relpath(target, self._run_dir) in self._state.get(_TEXTS, ())
            return is_own or not target.exists() or (content is not None and _holds(target, content))

        return next(filter(is_free, (path.with_name(f"{path.stem}{mark}{path.suffix}") for mark in _marks())))

    def write_text(self, path: Path, content: str) -> None:
        """Writes a small file, or replaces the run's earlier version of it."""
        target = self._announce(path, self.text(path, content))
        writer.write_text(target, content)
        self._state[_TEXTS] = sorted({*self._state.get(_TEXTS, ()), os.path.relpath(target, self._run_dir)})

    def _announce(self, wanted: Path, used: Path) -> Path:
        if used != wanted and wanted not in self._announced:
            self._announced.add(wanted)
            log.info(f"This run did not write {wanted}, so it leaves that alone and uses {used.name}.")
        return used


def _marks() -> Iterator[str]:
    return itertools.chain(["", ".tfdist"], (f".tfdist{number}" for number in itertools.count(2)))


def _holds(path: Path, text: str) -> bool:
    data = text.encode()
    return path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
