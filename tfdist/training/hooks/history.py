"""What a run's settings do not tell of it: where its weights came from, what changed on the way, whether it is over."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorboard.plugins.hparams import metadata, plugin_data_pb2

from tfdist.checkpoint import Checkpoint, paths, reader
from tfdist.training.hooks import Hook
from tfdist.training.run_directory import LEDGER
from tfdist.training.session import Report, Session

KEY = "tfdist/history"
WORKERS = "workers"
_EVENTS_SEARCHED = 10_000  # A run describes itself after its first step.


@dataclasses.dataclass
class History:
    """A run's history, as it is stored in the state. None means that it is not known.

    Attributes:
        origin: The checkpoint that the run started from. It is empty for fresh weights.
        origin_id: A checksum of that checkpoint, which identifies it whatever its path.
        workers: How many the latest launch had, when none was missing.
        last_step: That launch's budget.
        changes: Each is the step, the name of a setting or `WORKERS`, the old value and the new one.
        finished: Whether the budget or a hook has ended the run.
    """

    origin: str = ""
    origin_id: str = ""
    workers: int | None = None
    last_step: int | None = None
    changes: list[Sequence[Any]] = dataclasses.field(default_factory=list)
    finished: bool | None = None

    def note(self, step: int, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        """Adds the differences. Asynchronous runs pass their budget by chance amounts, which do not count."""
        step, after = min(step, self.last_step or step), json.loads(json.dumps(after))
        self.changes += [[step, name, before[name], new] for name, new in after.items() if before.get(name, new) != new]


def read(folder: Path, state: Mapping[str, Any]) -> History:
    """A run's history. Where its changes were not recorded, it has as much as the checkpoints and events show."""
    stored = state.get(KEY, {})
    if stored.get("changes") is not None:
        return History(**{field.name: stored[field.name] for field in dataclasses.fields(History)})
    headers = [header for header in map(reader.read_header, reversed(paths.in_directory(folder))) if header]
    headers.sort(key=lambda header: header["step"])
    origin = next((str(path) for header in headers if (path := header["settings"].get("init_from"))), "")
    history = History(origin, origin, _described_workers(folder), finished=stored.get("finished"))
    for earlier, later in itertools.pairwise(headers):
        history.note(earlier["step"], earlier["settings"], later["settings"])
    return history


def _described_workers(folder: Path) -> int | None:
    """The number in the run's row of TensorBoard's HParams."""
    for path in sorted([*folder.glob("events.out.tfevents.*"), *folder.glob("events/events.out.tfevents.*")]):
        with contextlib.suppress(tf.errors.OpError, DecodeError, ValueError, OverflowError):
            events = tf.compat.v1.train.summary_iterator(str(path)) if path.is_file() else ()
            for value in (
                value for event in itertools.islice(events, _EVENTS_SEARCHED) for value in event.summary.value
            ):
                if value.tag == metadata.SESSION_START_INFO_TAG:
                    data = plugin_data_pb2.HParamsPluginData.FromString(value.metadata.plugin_data.content)
                    return int(data.session_start_info.hparams[WORKERS].number_value) or None
    return None


class HistoryHook(Hook):
    """Keeps the history. It runs after the hooks that stop a run, and before the saver.

    Args:
        start: What this coordinator starts from.
        workers: How many the launch has.
    """

    def __init__(self, start: Checkpoint, workers: int) -> None:
        self._start = start.replace(arrays={})
        self._workers = workers

    def after_create_session(self, session: Session) -> None:
        start, config = self._start, session.config
        if LEDGER in start.state and session.resumed:
            history = read(session.run_dir, session.state)
            kept = {name: getattr(config, name) for name, info in config.flags().items() if info.is_kept}
            if start.step:
                before = {**start.settings, WORKERS: history.workers or self._workers}
                history.note(start.step, before, {**kept, WORKERS: self._workers})
        else:  # Fresh weights have the run's folder for a path.
            history = History() if start.path.is_dir() else History(str(start.path), _identity(start.path))
        history.workers, history.last_step, history.finished = self._workers, session.system.last_step, False
        session.state[KEY] = dataclasses.asdict(history)

    def after_run(self, session: Session, report: Report) -> None:
        session.state[KEY]["finished"] = session.finished and not session._is_out_of_time


def _identity(prefix: Path) -> str:
    """A V2 checkpoint's index has a checksum of every variable. One in format V1 is a single file."""
    for path in (Path(f"{prefix}.index"), prefix):
        with contextlib.suppress(OSError), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:8]
    return str(prefix)
