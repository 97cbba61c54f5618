"""The replay's files. The chief writes and reads them, so the learner needs no access to the run's folder.

Steps never change once they are stored, so a save only fetches the newest from the learner. Each file is a complete
NumPy archive of some consecutive steps. One that is lost or damaged costs its own steps and no others.
"""

import contextlib
import json
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfdist.checkpoint import writer
from tfdist.console import log
from tfdist.envs.user_code import live
from tfdist.errors import DisconnectedError
from tfdist.rl.off_policy.config import OffPolicyConfig
from tfdist.training.hooks import Hook
from tfdist.training.session import Report, Session

_FILE_BYTES = 8 << 20  # The newest file is written again at each save, until it has about this size.
_SAVES_PER_CHECKPOINT = 4  # Steps can cost far more than updates, so they are saved more often than the weights.
_NAME = re.compile(r"(\d+)-([0-9a-f]+)-(\d+)-(\d+)\.npz")
# The settings that decide what a step holds. Steps that were taken under other values would teach another task.
_ORIGIN = (
    *("env_name", "env_kwargs", "env_wrappers", "atari_protocol", "clip_rewards", "episodic_life", "use_action_mask"),
    *("observation_shape", "numbers_beside", "action_bounds"),
)


class ReplayFile(NamedTuple):
    """The name of one file. Names sort from the oldest steps to the newest.

    Attributes:
        generation: Counts the replays that the run's learners have had.
        token: Identifies that replay.
        first, stop: The range of the numbers that its steps had there.
    """

    generation: int
    token: str
    first: int
    stop: int

    def __str__(self) -> str:
        return f"{self.generation:03}-{self.token}-{self.first:09}-{self.stop:09}.npz"


class ReplaySaverHook(Hook):
    """Gives a new learner the saved steps, and saves new ones every few seconds and at the end."""

    def __init__(self, ask_learner: Callable[..., Any]) -> None:
        self._ask = ask_learner
        self._open: ReplayFile | None = None  # The steps from its `first` on are for the newest file.

    def after_create_session(self, session: Session) -> None:
        self._folder = session.run_dir / folder_name(session.files.run_id, session.config)
        self._open, self._saved_seconds = None, session.seconds

    def before_run(self, session: Session) -> None:
        if self._open is None:  # It waits for the first step, since a run that is finished needs no replay.
            self._open = self._restore(session)

    def after_run(self, session: Session, report: Report) -> None:
        if session.seconds - self._saved_seconds >= session.config.recovery_secs / _SAVES_PER_CHECKPOINT:
            self._save(session)

    def end(self, session: Session) -> None:
        with contextlib.suppress(DisconnectedError):  # The learner is lost. Its successor gets what has been saved.
            self._save(session)

    def _restore(self, session: Session) -> ReplayFile:
        config, files = session.config, self._needed(session.config.capacity)
        if files and files[-1].token == self._ask(session, "replay_token"):  # The learner still has them all.
            return files[-1]._replace(first=files[-1].stop)
        token, added = self._ask(session, "clear_replay"), 0
        for path in (self._folder / str(entry) for entry in files):
            try:
                steps = read(path)
            except (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile) as error:
                fault = str(error) or type(error).__name__
            else:
                added, fault = self._ask(session, "restore_replay", steps=steps)
            if fault:
                log.warning(f"{path} is damaged ({fault[:200]}), so the replay goes on without its steps.")
                with contextlib.suppress(OSError):
                    path.replace(f"{path}.damaged")
        if added:
            log.info(f"The replay is restored, with {min(added, config.capacity):,} steps.")
        elif session.step:
            others = [path.name for path in session.run_dir.glob("replay-*") if path != self._folder]
            cause = f" The steps in {others[0]} are of another environment, and stay there." if others else ""
            log.warning(f"no saved replay was found in {self._folder}, so updates wait for new steps.{cause}")
        return ReplayFile(files[-1].generation + 1 if files else 0, token, added, added)

    def _save(self, session: Session) -> None:
        config = session.config
        size = max(_FILE_BYTES // (config.observation_bytes // config.stack + 64), 1)
        while (opened := self._open) is not None:
            new = self._ask(session, "export_replay", first=opened.first, stop=opened.first + size, saved=opened.stop)
            if new is None:
                break
            entry = opened._replace(stop=new["stop"])
            with writer.replacing(self._folder / str(entry)) as temporary:
                self._folder.mkdir(exist_ok=True)
                with temporary.open("wb") as file:
                    np.savez(file, **new["steps"])
            is_full = entry.stop - entry.first >= size
            self._open = entry._replace(first=entry.stop) if is_full else entry
            if not is_full:
                break
        if self._open is not None:
            spare = set(self._files()).difference(self._needed(config.capacity))
            for path in [*(self._folder / str(entry) for entry in spare), *self._folder.glob(".*.npz.new")]:
                path.unlink(missing_ok=True)
        self._saved_seconds = session.seconds

    def _files(self) -> list[ReplayFile]:
        found = filter(None, (_NAME.fullmatch(path.name) for path in self._folder.glob("*.npz")))
        return sorted(ReplayFile(int(name[1]), name[2], int(name[3]), int(name[4])) for name in found)

    def _needed(self, capacity: int) -> list[ReplayFile]:
        """The newest files that together fill the replay, oldest first, without earlier versions of any of them."""
        needed: list[ReplayFile] = []
        for entry in reversed({entry[:3]: entry for entry in self._files()}.values()):
            if capacity > 0:
                needed.append(entry)
                capacity -= entry.stop - entry.first
        return needed[::-1]


def folder_name(run_id: str, config: OffPolicyConfig) -> str:
    """It follows from the run and its environment, so no other run's files are touched, and no other task's read."""
    origin = json.dumps([run_id, *(getattr(config, name) for name in _ORIGIN)])
    # The name of a program's own function changes from launch to launch, although the function may not.
    origin = re.sub(rf'{live.MAIN}:[^"\\]*', live.MAIN, origin)
    return f"replay-{zlib.crc32(origin.encode()):08x}"


def read(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a file, whose checksums must hold. Nothing is unpickled, and nothing is larger than the file."""
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if entry.compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"{entry.filename} is compressed")
            with archive.open(entry) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
                if file.read(1) or array.dtype.kind not in "biuf" or not array.ndim:
                    raise ValueError(f"{entry.filename} is not an array of numbers")
                arrays[entry.filename.removesuffix(".npy")] = array
    return arrays
