"""How a run describes itself: `flags.txt`, and for TensorBoard its HParams, its settings as text and its graph."""

import contextlib
import re
import textwrap
import zlib
from pathlib import Path
from typing import Any

from tfdist.console import log, muted
from tfdist.settings import Sources, registry
from tfdist.settings.fields import flag_text
from tfdist.settings.flagfiles import flag_line
from tfdist.training.hooks import Hook
from tfdist.training.session import Report, Session

# A checksum of the settings that the events describe. It is kept in the state, so that a resume which cuts the
# description from the events also forgets that it was written.
_DESCRIBED = "tfdist/described"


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
