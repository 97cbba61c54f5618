"""A run's `flags.txt`: the flagfile that runs the job again."""

import contextlib
import re
from pathlib import Path
from typing import Any

from tfdist.settings import Sources, registry
from tfdist.settings.flagfiles import flag_line
from tfdist.training.hooks import Hook
from tfdist.training.session import Session
from tfdist.training.system import Report


class FlagsHook(Hook):
    """Writes `flags.txt` when a run begins, and again once a later launch has trained."""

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
