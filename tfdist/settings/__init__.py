"""Settings: frozen dataclasses whose fields are flags, and the command lines and files that fill them."""

from tfdist.settings.fields import Settings, flag, suggest

__all__ = ["Settings", "flag", "suggest"]
