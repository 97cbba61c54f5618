"""Durations in ISO 8601, and offsets from GMT, which pandas alone would misread."""

import pytest

from tfdist.errors import UserError
from tfdist.scheduler.workloads.columns import Columns
from tfdist.scheduler.workloads.files import read_workload


@pytest.fixture
def read(tmp_path):
    def read(*rows):
        (path := tmp_path / "jobs.csv").write_text("\n".join(["submit_time;gpus;duration", *rows]))
        return read_workload(path, Columns(()), {}, 8)[0]

    return read


@pytest.mark.parametrize("neighbour", ["7", "7.5", "7,5"])
@pytest.mark.parametrize(
    ("text", "seconds"),
    [("PT1.5H", 5400), ("PT1,5H", 5400), ("PT1.500S", 1.5), ("PT1,500S", 1.5), ("P0.5D", 43200), ("P1DT2M", 86520)],
)
def test_an_iso_duration_does_not_depend_on_the_files_decimal_mark(read, neighbour, text, seconds):
    assert read(f"0;1;{text}", f"1;1;{neighbour}").lengths[0] == seconds


@pytest.mark.parametrize("text", ["P1M", "P1D2M", "P1Y", "PT", "-PT1H"])
def test_an_iso_duration_of_no_fixed_length_is_refused(read, text):
    with pytest.raises(UserError, match=f"row 2, column duration: '{text}' is not a number"):
        read(f"0;1;{text}")


@pytest.mark.parametrize(("zone", "hours"), [("GMT+1", 7), ("GMT-1", 9), ("GMT+0530", 2.5), ("Etc/GMT+1", 9)])
def test_gmt_plus_one_is_an_hour_ahead_of_utc(read, zone, hours):
    assert read("2025-03-01 00:00Z;1;5", f"2025-03-01 08:00 {zone};1;5").submit_times[1] == 3600 * hours


@pytest.mark.parametrize("zone", ["GMT+5.5", "GMT+15", "CET+1"])
def test_an_unclear_offset_is_refused(read, zone):
    with pytest.raises(UserError, match="not a date with a clear offset from UTC"):
        read("2025-03-01 00:00Z;1;5", f"2025-03-01 08:00 {zone};1;5")
