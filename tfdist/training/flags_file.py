"""A run's `flags.txt`: the flagfile that runs the job again."""

import contextlib
import re
from pathlib import Path

from tfdist.settings import registry
from tfdist.settings.flagfiles import flag_line
from tfdist.training.config import TrainingConfig
from tfdist.training.hooks import Hook
from tfdist.training.session import Session
from tfdist.training.system import Report


class FlagsHook(Hook):
    """Writes `flags.txt` when a run begins, and again once a later launch has trained."""

    def after_create_session(self, session: Session) -> None:
        self._written = False
        if not session.resumed:
            self._write(session)

    def after_run(self, session: Session, report: Report) -> None:
        if report.steps and not self._written:
            self._write(session)

    def _write(self, session: Session) -> None:
        path = session.files.text(session.run_dir / "flags.txt")
        session.files.write_text(session.run_dir / "flags.txt", flags_text(path, session.system.name, session.config))
        self._written = True


def flags_text(path: Path, command: str, config: TrainingConfig) -> str:
    """What this launch and earlier ones chose. The rest are comments: to give a flag can change its meaning."""
    values = {name: getattr(config, name) for name in config.flags() if name not in ("job_name", "task_index")}
    values["run_dir"] = str(path.parent.resolve())
    chosen = {"run_dir", *config.given, *config.inherited_values()}
    with contextlib.suppress(OSError, UnicodeError):  # An earlier launch may have chosen what equals a default.
        chosen |= config.inherited.intersection(re.findall(r"^--(\w+)=", path.read_text("utf-8-sig"), re.MULTILINE))
    lines = [f"# tfdist {command} --flagfile=flags.txt"]
    lines += [flag_line(name, value) for name, value in values.items() if name in chosen]
    lines += [flag_line(name, text) for name, text in registry.script_arguments() if name not in values]
    lines += ["", "# Not given: defaults, or taken from the checkpoint."]
    lines += [f"# {flag_line(name, value)}" for name, value in values.items() if name not in chosen]
    return "\n".join(lines) + "\n"
