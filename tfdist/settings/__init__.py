"""Settings: frozen dataclasses whose fields are flags, and the command lines and files that fill them."""

from tfdist.settings.base import Settings
from tfdist.settings.fields import flag, suggest

__all__ = ["Settings", "flag", "suggest"]
