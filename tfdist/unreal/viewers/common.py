"""What `tfdist display` and `tfdist visualize` share."""

import importlib
import os
import sys
from types import ModuleType
from typing import Any

from tfdist.checkpoint import load
from tfdist.console import show
from tfdist.errors import UserError
from tfdist.settings import Sources
from tfdist.unreal.config import UnrealConfig, ViewerSettings
from tfdist.unreal.inference import UnrealModel


def load_viewed(sources: Sources[Any]) -> UnrealModel:
    """The newest checkpoint in `checkpoint_dir`, with the given flags over its stored settings."""
    settings: ViewerSettings = sources.resolve()
    try:
        checkpoint = load(settings.folder, rename=settings.rename, ignore_unused=settings.ignore_unused)
    except UserError as error:
        raise UserError(f"Could not find old checkpoint: {error}") from None
    if not UnrealModel.recognises(checkpoint):
        raise UserError(f"{checkpoint.path} is not an UNREAL checkpoint; tfdist inspect says what it is")
    model = UnrealModel.load(checkpoint, sources.for_class(UnrealConfig))
    show(f"checkpoint loaded: {checkpoint.path}")
    return model


def has_screen() -> bool:
    """Whether a window can open. Without a screen, both toolkits would quietly draw to nowhere."""
    variables = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    return not sys.platform.startswith("linux") or any(os.environ.get(name) for name in variables)


def import_extra(module: str) -> ModuleType:
    """A module of the display extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f'cannot import {module} ({error}): pip install ".[display]" in the tfdist folder') from error
