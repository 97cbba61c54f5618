"""What a run records about itself.

Its `History` says where its weights came from, what changed on the way, and whether it is over. `flags.txt` runs it
again. And TensorBoard gets its HParams, its settings as text and its graph.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import re
import textwrap
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorboard.plugins.hparams import metadata, plugin_data_pb2

from tfdist.checkpoint import Checkpoint, paths, reader
from tfdist.console import log, muted
from tfdist.settings import Sources, registry
from tfdist.settings.fields import flag_text
from tfdist.settings.flagfiles import flag_line
from tfdist.training.hooks import Hook
from tfdist.training.run_directory import LEDGER
from tfdist.training.session import Report, Session

KEY = "tfdist/history"
WORKERS = "workers"
# A checksum of the settings that the events describe. It is kept in the state, so that a resume which cuts the
# description from the events also forgets that it was written.
_DESCRIBED = "tfdist/described"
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
            values = (value for event in itertools.islice(events, _EVENTS_SEARCHED) for value in event.summary.value)
            for value in values:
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


class FlagsHook(Hook):
    """Writes the flagfile that runs the job again: when a run begins, and once a later launch has trained."""

    def __init__(self, sources: Sources[Any]) -> None:
        self._sources = sources

    def after_create_session(self, session: Session) -> None:
        self._written = False
        if not session.resumed:
            self._write(session)

    def after_run(self, session: Session, report: Report) -> None:
        if report.steps and not self._written:
            self._write(session)

    def _write(self, session: Session) -> None:
        path, config = session.files.text(session.run_dir / "flags.txt"), session.config
        values = {name: getattr(config, name) for name in config.flags() if name not in ("job_name", "task_index")}
        values["run_dir"] = str(path.parent.resolve())
        chosen, others = self._sources.giving(run_dir=values["run_dir"]).flagfile(values, _names_in(path))
        lines = [f"# To run the job again: tfdist {session.system.name} --flagfile=flags.txt", *chosen]
        lines += [flag_line(name, text) for name, text in registry.script_arguments() if name not in values]
        lines += ["", "# Not given: defaults, or taken from the checkpoint.", *(f"# {line}" for line in others)]
        session.files.write_text(session.run_dir / "flags.txt", "\n".join(lines) + "\n")
        self._written = True


def _names_in(path: Path) -> list[str]:
    """The flags that an earlier launch wrote, other than as comments."""
    with contextlib.suppress(OSError, UnicodeError):
        return re.findall(r"^--(\w+)=", path.read_text("utf-8-sig"), re.MULTILINE)
    return []


class DescriptionHook(Hook):
    """Describes a run after its first step, and again when it goes on with other settings."""

    def after_create_session(self, session: Session) -> None:
        self._is_due = True

    def after_run(self, session: Session, report: Report) -> None:
        if not (self._is_due and report.steps):
            return
        self._is_due, config = False, session.config
        flags = {name: info for name, info in config.flags().items() if info.is_kept and not info.inert}
        values = {name: getattr(config, name) for name in flags}
        checksum = zlib.crc32(repr(values).encode())
        if _DESCRIBED not in session.state:
            _write_graph(session)
            plain = {name: flag_text(value) if isinstance(value, tuple) else value for name, value in values.items()}
            known = {name: value for name, value in plain.items() if value is not None}
            session.summaries.hparams({"command": session.system.name, "workers": session.workers, **known})
        if session.state.get(_DESCRIBED) != checksum:
            changed = config.non_default()
            parts = {
                "Not the default": [flag_line(name, value) for name, value in values.items() if name in changed],
                "Defaults": [flag_line(name, value) for name, value in values.items() if name not in changed],
            }
            blocks = [f"#### {title}\n\n{_as_code(lines)}" for title, lines in parts.items() if lines]
            session.summaries.text("settings", "\n\n".join([f"### {session.system.name}", *blocks]), step=0)
        session.state[_DESCRIBED] = checksum
        session.summaries.flush()


def _as_code(lines: list[str]) -> str:
    """TensorBoard shows text as Markdown, which leaves only an indented block as it is."""
    return textwrap.indent("\n".join(lines), "    ")


def _write_graph(session: Session) -> None:
    try:
        with muted():
            graph = session.system.graph(session.snapshot())
    except (TypeError, ValueError, RuntimeError) as error:  # A user's network may defy tracing.
        log.warning(f"TensorBoard will have no graph: {error}")
    else:
        if graph is not None:
            session.summaries.graph(graph)
