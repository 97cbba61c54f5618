"""Which files a run wrote itself. Those are the only ones that it ever replaces or removes."""

import itertools
import os
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfdist.checkpoint import finding, reading, writing
from tfdist.console import log

LEDGER = "tfdist/saved"
_RUN = "tfdist/run"
_TEXTS = "tfdist/texts"
_EARLY = "early"


class OwnFiles:
    """Where a file that is not the run's has the name, the run's own gets `.tfdist` in its name.

    Attributes:
        run_id: Stored in the state of every checkpoint.
    """

    def __init__(self, run_dir: Path, command: str, state: dict[str, Any], resumed: bool) -> None:
        self._run_dir = run_dir
        self._command = command
        self._state = state
        self._announced: set[Path] = set()
        # Until a resumed run has stored its id, each launch must arrive at the same one.
        folder = f"{zlib.crc32(bytes(run_dir.resolve())):08x}"
        adopted = f"{_EARLY if LEDGER in state else 'adopted'}-{folder}"
        self.run_id: str = state.setdefault(_RUN, adopted if resumed else uuid.uuid4().hex[:12])

    @property
    def began_unmarked(self) -> bool:
        """Whether a tfdist that stored no id began the run."""
        return self.run_id.startswith(_EARLY)

    def wrote(self, prefix: Path) -> bool:
        """Whether the run wrote that checkpoint."""
        header = reading.read_header(prefix)
        if header.get("command") != self._command:
            return False
        run_id = header["state"].get(_RUN)
        return run_id == self.run_id or (run_id is None and self.began_unmarked)

    def checkpoint(self, prefix: Path) -> Path:
        """The prefix under which the run keeps the checkpoint that it would call `prefix`."""
        numbered = finding.step_of(prefix) is not None
        stem, dash, step = prefix.name.rpartition("-") if numbered else (prefix.name, "", "")
        names = (prefix.with_name(f"{stem}{mark}{dash}{step}") for mark in _marks())
        return self._announce(prefix, next(name for name in names if not finding.files_of(name) or self.wrote(name)))

    def remove_checkpoint(self, prefix: Path) -> None:
        """Removes it if it is the run's. The index goes first, so that a kill leaves nothing that looks whole."""
        if self.wrote(prefix):
            for suffix in (writing.INDEX, writing.DATA):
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
        writing.write_text(target, content)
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
