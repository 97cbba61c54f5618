"""The originals' checkpoints and reference outputs, which are not part of this repository."""

import os
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("TFDIST_LEGACY", Path(__file__).resolve().parents[2] / "shared" / "legacy"))


def legacy(relative):
    """The path of a piece of reference data. Skips the calling test where it is absent."""
    if not ROOT.is_dir():
        pytest.skip(f"the originals' reference data is not in {ROOT}; set TFDIST_LEGACY to its folder")
    return ROOT / relative
