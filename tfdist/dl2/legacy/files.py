"""The original's files: a checkpoint for each network, the settings, and the curves as text."""

import functools
import re
from pathlib import Path

from tfdist.checkpoint import paths, writer
from tfdist.dl2.config import VALUE, DL2Config
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.training.hooks import Hook
from tfdist.training.session import Session
from tfdist.training.system import Report

_SAVED = "dl2_saved"
_LENGTHS = "dl2_log_lengths"
_GROWING = ("sl_validation", "rl_validation", "rl_train_jct", "rl_train_makespan", "DL2_JCTs", "DL2_states")


class LogFiles:
    """Text files in the folder of the logs. In a `--run_dir`, a resume cuts each back to the restored step."""

    def __init__(self, session: Session) -> None:
        config: DL2Config = session.config
        self._files = session.files
        self._directory = _made(session.run_dir if config.run_dir else Path(config.experiment_name or "backup"))
        # Without --run_dir, other runs may append to the same files, so those are never cut back.
        self._lengths: dict[str, int] = session.state.setdefault(_LENGTHS, {}) if config.run_dir else {}
        for path in (self._directory / f"{stem}.txt" for stem in _GROWING if config.run_dir):
            self._lengths.setdefault(path.name, path.stat().st_size if path.exists() else 0)

    def write(self, name: str, lines: list[str]) -> None:
        """Writes a file, or replaces the run's own."""
        self._files.write_text(self._directory / name, "".join(f"{line}\n" for line in lines))

    def append(self, name: str, line: str) -> None:
        """Adds a line."""
        path = self._directory / name
        try:
            with path.open("ab") as file:
                file.truncate(min(self._lengths.get(name, file.tell()), file.tell()))
                file.write(f"{line}\n".encode())
            if name in self._lengths:
                self._lengths[name] = path.stat().st_size
        except OSError as error:
            raise writer.disk_error(path, error) from None


class OriginalFilesHook(Hook):
    """Writes the settings, `{policy,value}_<mode>_<tasks>_<step>.ckpt`, and the training episodes' figures."""

    def after_create_session(self, session: Session) -> None:
        config: DL2Config = session.config
        self._logs = LogFiles(session)
        self._models = _made(session.run_dir if config.run_dir else Path(config.model_dir))
        self._saved_step = session.step
        modes = config.training_mode.lower().split("+")
        pattern = re.compile(rf"(policy|value)_({'|'.join(modes)})_(ps_)?worker_\d+\.ckpt")
        others = [prefix for prefix in paths.in_directory(self._models) if pattern.fullmatch(prefix.name)]
        if others and not session.resumed:
            raise UserError(f"{others[0]} is from another run, and this one could overwrite it. Choose a --run_dir.")
        for mode in modes:
            settings = config.phase(mode.upper())
            lines = [f"{name.upper():<29} {getattr(settings, name)!s:<100}\n" for name in config.flags()]
            session.files.write_text(self._models / f"{mode}_model.config", "\n".join([*lines, ""]))
        self._logs.write("config.md", lines)
        if not session.resumed:
            session.summaries.text("Config", "\n".join(" ".join(line.split()) + "\n" for line in lines))

    def after_run(self, session: Session, report: Report) -> None:
        mode = session.config.mode_after(session.step - 1)
        if mode == "RL" and any(result["episodes"] for result in report.data):
            for name, tag in (("jct", "Central JCT"), ("makespan", "Central Makespan")):
                self._logs.append(f"rl_train_{name}.txt", f"step {session.step}: {report.scalars[tag]}")
        if session.config.is_due(session.step, session.config.phase(mode).checkpoint_interval):
            self._save(session)

    def end(self, session: Session) -> None:
        if not session.restarting:
            self._save(session)

    def _save(self, session: Session) -> None:
        if session.step == self._saved_step:
            return
        config: DL2Config = session.config
        self._saved_step, mode = session.step, config.mode_after(session.step - 1)
        for scope in config.trained_scopes(mode):
            if scope == VALUE and not config.save_value_model:
                continue
            stem = f"{scope.removesuffix('_net')}_{mode.lower()}_{'ps_worker' if config.ps_worker else 'worker'}"
            steps = session.state.setdefault(_SAVED, {}).setdefault(stem, [])
            steps.append(session.step)
            path = (self._models / f"{stem}_{session.step}.ckpt").resolve()
            session.save(str(path), functools.partial(_only, scope))
            while 0 < config.max_num_checkpoints < len(steps):
                oldest = (self._models / f"{stem}_{steps.pop(0)}.ckpt").resolve()
                session.files.remove_checkpoint(session.files.checkpoint(oldest))


def _only(scope: str, arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if name.startswith(f"{scope}/")}


def _made(directory: Path) -> Path:
    directory = directory.expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot use the folder {directory}: {error.strerror}") from None
    return directory
