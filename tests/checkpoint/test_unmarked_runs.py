"""The earliest runs stored no id, and a resume must still know their files for its own."""

import pytest

from tfdist.checkpoint import migrations
from tfdist.training.run_directory import LEDGER, OwnFiles


@pytest.mark.parametrize(
    ("version", "state", "replaces"),
    [
        (1, {LEDGER: []}, True),
        (1, {LEDGER: [], "tfdist/run": "early-0a1b2c3d"}, True),
        (1, {LEDGER: [], "tfdist/run": "0a1b2c3d4e5f"}, False),
        (1, {}, False),
        (2, {LEDGER: []}, False),
    ],
)
def test_only_a_run_that_began_without_an_id_replaces_an_unlisted_file(tmp_path, version, state, replaces):
    header = {"command": "mine", "settings": {}, "step": 0, "env_steps": 0, "seconds": 0.0, "state": state}
    files = OwnFiles(tmp_path, "mine", migrations.upgraded(header, version)["state"], resumed=True)
    (tmp_path / "flags.txt").write_text("--seed=1")
    assert files.text(tmp_path / "flags.txt").name == ("flags.txt" if replaces else "flags.tfdist.txt")
