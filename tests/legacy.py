"""The originals' checkpoints and reference outputs. Two pieces are in `recorded/`; the rest is kept elsewhere."""

import os
from pathlib import Path

import pytest

from tfdist.settings import arguments

RECORDED = Path(__file__).parent / "recorded"
_BESIDE_THE_CHECKOUT = Path(__file__).resolve().parents[2] / "shared" / "legacy"


def legacy(relative):
    """The path of a piece of reference data. Without it the calling test skips, or fails if TFDIST_LEGACY is set."""
    named = os.environ.get("TFDIST_LEGACY")
    root = Path(named) if named else _BESIDE_THE_CHECKOUT
    for path in (RECORDED / relative, root / relative):
        if path.exists() or path.with_name(f"{path.name}.index").exists():
            return path
    if named:
        pytest.fail(f"TFDIST_LEGACY is {named}, which has no {relative}")
    pytest.skip(f"the originals' reference data is not in {root}; set TFDIST_LEGACY to its folder")


def original(settings_class, command, **flags):
    """The settings of `tfdist COMMAND --preset=original`, under which the reference data holds."""
    return arguments.from_keywords(settings_class, command, {"preset": "original", **flags}).resolve()


def original_flags(settings_class, command):
    """What that preset sets."""
    return arguments.parse_values(settings_class, ["--preset=original"], command)
