"""The original's two checkpoints in a folder: `mini`, the best so far, and the real game's `latest`."""

import operator
from pathlib import Path

from tfdist.checkpoint import Checkpoint, finding, load
from tfdist.console import log
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.thought_sc2.config import AgentConfig
from tfdist.thought_sc2.legacy.console import WIN_RATE_TAG
from tfdist.thought_sc2.network import POLICY, old_name
from tfdist.training.best import KeepBestHook
from tfdist.training.hooks import Hook
from tfdist.training.session import Report, Session


def load_restored(config: AgentConfig, latest: bool = False, default: str = "") -> Checkpoint | None:
    """The checkpoint that `--restore_model_path` means. With `--restore_model` alone, that is `default`."""
    if not config.restore_model_path:
        if not (config.restore_model and "restore_model" in config.given):
            return None
        if not (default and Path(default).is_dir()):
            missing = f"there is no {default} here, which the original ships" if default else "it has no default here"
            raise UserError(f"--restore_model needs --restore_model_path, since {missing}")
        config = config.replace(restore_model_path=default)
    if not config.restore_model:
        log.info(f"--restore_model is False, so {config.restore_model_path} is not loaded.")
        return None
    path = Path(config.restore_model_path).expanduser()
    prefix = path / ("latest" if latest else "mini")
    found = load(prefix if finding.files_of(prefix) else path, rename=config.rename, ignore_unused=config.ignore_unused)
    if latest and found.path.name == "mini" and path.is_dir():
        raise UserError(f"--load_latest: {config.restore_model_path} has `mini`, but no `latest`")
    return found


def keep_best_hook() -> Hook:
    """Saves `mini` when an iteration is the best so far, by level and then win rate."""

    def rank(report: Report) -> list[float]:
        return [report.extras["difficulty"], report.scalars[WIN_RATE_TAG]]

    def as_played(arrays: Arrays) -> Arrays:
        # The weights that earned the win rate are those from before the update, which the old policy still has.
        return {name: arrays[old_name(name) if name.startswith(POLICY) else name] for name in arrays}

    return KeepBestHook("mini", "best", operator.ge, rank=rank, select=as_played)


class KeepLatestHook(Hook):
    """Saves `latest` after every iteration."""

    def after_run(self, session: Session, report: Report) -> None:
        session.save("latest")
