"""What TensorBoard shows of a run beside its curves: HParams, the settings as text, and the graph."""

import textwrap
import zlib

from tfdist.console import log, muted
from tfdist.settings.fields import flag_text
from tfdist.settings.flagfiles import flag_line
from tfdist.training.hooks import Hook
from tfdist.training.session import Report, Session

_DESCRIBED = "tfdist/described"  # In the state, so that it goes back with the events when the run does.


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
    """Markdown leaves an indented block as it is."""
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
