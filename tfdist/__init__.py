"""Four TensorFlow 1 distributed reinforcement-learning systems on one parameter-server runtime.

The names in `__all__` and the Gymnasium ids `tfdist/...` are the public interface; the modules are internal. A name is
imported on first use, so `import tfdist` does not import TensorFlow.
"""

import pkgutil
import sys
from pathlib import Path
from typing import Any

__version__ = "0.1.0"


def _is_the_command() -> bool:
    """Whether Python was started as `tfdist ...` or `python -m tfdist ...`."""
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
    return Path(program).name in ("tfdist", "-mtfdist")


if not _is_the_command():  # It registers them once its flags are valid: Gymnasium would treble the time of --help.
    import tfdist.envs.registration  # noqa: F401

_PUBLIC = {
    "tfdist.checkpoint": ["load_checkpoint"],
    "tfdist.cli": ["main"],
    "tfdist.cluster.groups": ["Group"],
    "tfdist.cluster.worker": ["Worker", "WorkerContext"],
    "tfdist.errors": ["TfdistError", "UserError"],
    "tfdist.learning": ["learn"],
    "tfdist.nn.optimizers": ["SGD", "Adagrad", "Adam", "Momentum", "RMSProp"],
    "tfdist.nn.layers": ["Dense"],
    "tfdist.nn.network": ["Network"],
    "tfdist.settings": ["flag"],
    "tfdist.tools.loading": ["load_model"],
    "tfdist.training.config": ["TrainingConfig"],
    "tfdist.training.hooks": ["Hook"],
    "tfdist.training.hooks.standard": ["LoggingHook", "StopAfterTimeHook", "StopAtStepHook"],
    "tfdist.training.train": ["train"],
    "tfdist.training.saving": ["CheckpointSaverHook"],
    "tfdist.training.session": ["Session"],
    "tfdist.training.system": ["Report", "System"],
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfdist' has no attribute {name!r}")
    return pkgutil.resolve_name(f"{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
