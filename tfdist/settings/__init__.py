"""Settings: frozen dataclasses whose fields are flags, and the command lines, files and checkpoints that fill them."""

from tfdist.settings.base import ReadingSettings, Settings
from tfdist.settings.fields import flag, sticky, suggest
from tfdist.settings.sources import Sources

__all__ = ["ReadingSettings", "Settings", "Sources", "flag", "sticky", "suggest"]
