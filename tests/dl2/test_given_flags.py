"""A flag that is given counts as given, even at its default value."""

import pytest

from tests.dl2.test_defaults import configured
from tests.helpers import tfdist


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dl2", "--nodes=16"], "--nodes is for the general cluster"),
        (["dl2", "--preset=workload", "--nobidding"], "--bidding is for the original's simulator"),
        (["dl2_compare", "--round_seconds=60"], "--round_seconds is for the general cluster"),
        (["dl2_compare", "--workload=generated", "--val_dataset=10"], "--val_dataset is for the original's simulator"),
    ],
)
def test_a_flag_of_the_other_simulator_is_refused(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in tfdist(*arguments, status=2).err


def test_imitation_keeps_a_flag_at_the_default_of_rl_also_after_a_resume():
    first = configured("--training_mode=SL+RL --val_interval=200")
    for config in (first, configured("", first)):
        assert (config.phase("SL").val_interval, config.phase("SL").checkpoint_interval) == (200, 100)
