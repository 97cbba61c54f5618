"""What real logs of jobs hold: time zones, jobs that never started, and odd rows."""

import pytest

from tests.scheduler.test_files import FIXED_WIDTH
from tfdist.scheduler.config import WorkloadSettings
from tfdist.scheduler.workloads.sources import load_workloads


@pytest.fixture
def read(tmp_path, capsys):
    """Gives each job's submit time, GPUs and seconds by its id, and what the user was told."""

    def read(*lines):
        (tmp_path / "jobs").write_text("\n".join(lines) + "\n", encoding="utf-8")
        (workload,) = load_workloads(WorkloadSettings(workload=str(tmp_path / "jobs")))
        columns = (workload.submit_times.tolist(), workload.gpus.tolist(), workload.lengths.tolist())
        return dict(zip(workload.ids, zip(*columns, strict=True), strict=True)), capsys.readouterr().err

    return read


@pytest.mark.parametrize(
    "noon_utc",
    [
        "2025-03-01T12:00:00Z",
        "2025-03-01T13:00:00.000+01:00",
        "20250301T130000+0100",
        "2025-03-01 12:00 utc",
        "2025-03-01 13:00:00+01",
        "2025-03-01 13:00 GMT+0100",
        "2025-03-01 13:00:00GMT+1",
        "2025-03-01 13:00 GMT +01:00",
        "2025-03-01 07:00 UTC-5",
        "2025-03-01 07:00 UTC\u221205:00",
        "2025-03-01 17:30 UTC+5:30",
        "2025-03-01 17:30 UTC+530",
        "2025-03-01 13:00 (UTC+01:00)",
        "2025-03-02 UTC+12",
        "Sat Mar 01 2025 13:00:00 GMT+0100 (Central European Time)",
        "Sat Mar 01 13:00:00 GMT+01:00 2025",
        "Sat Mar  1 07:00:00 EST 2025",
        "Sat, 01 Mar 2025 07:00:00 -0500",
        "March 1, 2025 at 1:00:00 PM GMT+1",
        "01.03.2025 13:00 MEZ",
        "2025-03-01 13:00:00.000000001 +0100 CET",
        "2025-03-01 09:00:00 -0300 -03",
        "2025-03-01T13:00+01:00[Europe/Paris]",
        "2025-03-01 07:00 America/New_York",
        "2025-03-01 11:00 Etc/GMT+1",
    ],
)
def test_every_spelling_of_a_time_zone(read, noon_utc):
    jobs, _ = read("id;submit_time;gpus;duration", "a;2025-03-01 00:00:00+00:00;1;5", f"b;{noon_utc};1;5")
    assert jobs["b"] == (12 * 3600, 1, 5)


@pytest.mark.parametrize("zones", ["PDT PST", "CDT CST", "CEST CET", "BST GMT", "GMT+0200 GMT+0100"])
def test_the_same_reading_of_the_clock_before_and_after_it_goes_back(read, zones):
    jobs, _ = read("id;submit_time;gpus;duration", *(f"{zone};2025-11-02 01:30 {zone};1;5" for zone in zones.split()))
    assert [jobs[zone][0] for zone in zones.split()] == [0, 3600]


UNIX = ["1735718400", "1735718460", "1735722060", "1735719000", "1735719300"]
DATES = [f"2025-01-01 {time}" for time in ("08:00", "08:01", "09:01", "08:10", "08:15")]
SECONDS = ["0", "0", "3600", "600", "900"]


@pytest.mark.parametrize("duration", [None, "300"])
@pytest.mark.parametrize(
    ("times", "start"),
    [
        *((UNIX, start) for start in ("0", "-1", "", "None", "Unknown", "1735718000")),
        *((SECONDS, start) for start in ("0", "-1", "599.0e-1")),
        *((DATES, start) for start in ("0", "None", "1970-01-01 01:00", "1969-12-31 19:00", "2025-01-01 08:00")),
        *((DATES, start) for start in ("0000-00-00 00:00:00", "0001-01-01T00:00:00Z")),
    ],
)
def test_a_job_that_never_started_is_skipped(read, times, start, duration):
    jobs, said = read(
        f"id,submit_time,start_time,end_time,gpus,{'duration' if duration else 'note'}",
        f"never,{times[3]},{start},{times[4]},1,{duration}",
        f"ran,{times[0]},{times[1]},{times[2]},2,3600",
    )
    assert jobs == {"ran": (0, 2, 3600)}
    assert "Skipped 1 " in said and "(row 2)" in said


def test_a_time_that_was_counted_from_1970_is_skipped(read):
    jobs, said = read("id,submit_time,gpus,duration", "a,1735718400,1,5", "b,1735719000,1,1735719300", "c,0,1,5")
    assert jobs == {"a": (0, 1, 5)}
    assert "1 with no submit time (row 4); 1 as never started (row 3)" in said


@pytest.mark.parametrize("starts", [("", ""), ("0", "50"), ("yes", "no"), ("1735700400", "1735701000")])
def test_starts_that_cannot_be_compared_with_the_submissions_skip_nothing(read, starts):
    jobs, _ = read("submit_time,start,gpus,duration", f"1735718400,{starts[0]},1,5", f"1735719000,{starts[1]},1,5")
    assert len(jobs) == 2


COLUMNS = ["JobID", "JobName", "Submit", "Start", "End", "Elapsed", "Constraints", "AllocTRES", "State"]
OTHERS = {"801": (0, 2, 3600), "803": (7200, 1, 300)}


def sacct(columns=COLUMNS, **odd):
    """Three jobs on the night when Europe's clocks went back. The second has the `odd` cells."""
    jobs = [
        ("801", "train", "01:30", "01:30", "02:30", "01:00:00", 2),
        ("802", "tune", "02:30", "02:40", "02:50", "00:10:00", 1),
        ("803", "probe", "03:30", "03:30", "03:35", "00:05:00", 1),
    ]
    yield "|".join(columns)
    for job, name, *times, elapsed, gpus in jobs:
        cells = [job, name, *(f"2025-10-26T{time}:00" for time in times), elapsed, "", f"gres/gpu={gpus}", "FAILED"]
        row = dict(zip(COLUMNS, cells, strict=True)) | (odd if job == "802" else {})
        yield "|".join(row[column] for column in columns)


NAMES = ["a|b", "|", "a||b|c", '"open', 'say "hi"', "two\nlines", "a\n\nb|c\nd", " a # b", "a,b;c\td"]


@pytest.mark.parametrize("place", [0, 1, 8])
@pytest.mark.parametrize("name", NAMES)
def test_sacct_names_may_hold_anything(read, name, place):
    columns = [column for column in COLUMNS if column != "JobName"]
    jobs, _ = read(*sacct([*columns[:place], "JobName", *columns[place:]], JobName=name))
    assert jobs == OTHERS | {"802": (3600, 1, 600)}


@pytest.mark.parametrize(
    "odd",
    [
        {"Constraints": "a100|v100"},
        {"Elapsed": "INVALID"},
        {"End": "2025-10-26T01:50:00"},
        {"Start": "2025-10-26T02:05:00", "End": "2025-10-26T02:15:00"},
    ],
)
def test_an_odd_sacct_row_is_read_if_its_job_is_known(read, odd):
    assert read(*sacct(**odd))[0] == OTHERS | {"802": (3600, 1, 600)}


@pytest.mark.parametrize(
    "odd",
    [
        {"Elapsed": "INVALID", "End": "2025-10-26T02:10:00"},
        {"Elapsed": "49710-06:28:15"},
        {"Submit": "garbage"},
        {"AllocTRES": "garbage"},
        {"Start": "None"},
        {"JobName": "a|b", "Constraints": "c|d"},
    ],
)
def test_any_other_odd_sacct_row_is_skipped_and_named(read, odd):
    jobs, said = read(*sacct(**odd))
    assert jobs == OTHERS
    assert "(row 3)" in said


def test_a_dump_that_is_cut_off_keeps_its_whole_rows(read):
    jobs, said = read(*sacct(), "804|last|2025-10-26T04:0")
    assert len(jobs) == 3 and "1 with too few or too many cells (row 5)" in said


@pytest.mark.parametrize("name", ["1.5b", "c++"])
def test_a_name_in_place_of_the_id_is_no_step_and_is_not_cut_short(read, name):
    assert read(*sacct(COLUMNS[1:], JobName=name))[0][name] == (3600, 1, 600)


def test_a_line_break_in_a_fixed_width_dump_loses_only_its_job(read):
    jobs, said = read(FIXED_WIDTH.replace("my job", "my\njob"))
    assert jobs == {"502": (0, 1, 1200)} and "row 3" in said
