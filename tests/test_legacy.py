"""When a comparison with the originals runs, skips or fails."""

import pytest

from tests import legacy


def test_absent_data_skips_unless_it_was_promised(monkeypatch, tmp_path):
    monkeypatch.setattr(legacy, "_BESIDE_THE_CHECKOUT", tmp_path)
    monkeypatch.delenv("TFDIST_LEGACY", raising=False)
    assert legacy.legacy("thought_game/trajectories.npz").is_file()
    assert legacy.legacy("async_q/breakout_plain_v1/model.ckpt-1571").is_file()
    with pytest.raises(pytest.skip.Exception):
        legacy.legacy("unreal/maze")
    monkeypatch.setenv("TFDIST_LEGACY", str(tmp_path))
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as outcome:
        legacy.legacy("unreal/maze")
    assert outcome.type is pytest.fail.Exception
