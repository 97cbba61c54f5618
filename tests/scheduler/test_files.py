"""Workloads and throughput tables as they are published, exported and saved."""

import json

import pytest

from tfdist.errors import UserError
from tfdist.scheduler.config import WorkloadSettings
from tfdist.scheduler.workloads import files
from tfdist.scheduler.workloads.columns import Columns
from tfdist.scheduler.workloads.files import read_throughputs
from tfdist.scheduler.workloads.sources import load_workloads

# Submit times, GPUs and seconds.
JOBS = [[0, 90_000], [2, 1], [93_600, 1200]]
CLEAN = "id,submit_time,gpus,duration\n501,0,2,93600\n502,90000,1,1200\n"
SACCT = """\
JobID|Submit|Start|End|Elapsed|AllocTRES|State
501_1|2025-03-01T08:00:00|2025-03-01T08:00:10|2025-03-02T10:00:10|1-02:00:00|cpu=8,gres/gpu:a100=2,gres/gpu=2|COMPLETED
501_1.batch|2025-03-01T08:00:10|2025-03-01T08:00:10|2025-03-02T10:00:10|1-02:00:00|cpu=8,gres/gpu=2|COMPLETED
501_1.0|2025-03-01T08:00:10|2025-03-01T08:00:10|2025-03-02T10:00:10|1-02:00:00|cpu=8,gres/gpu=2|COMPLETED
501_[2-9]|2025-03-01T08:00:00|Unknown|Unknown|00:00:00||PENDING
502|2025-03-02T09:00:00|2025-03-02T09:00:02|2025-03-02T09:20:02|20:00|gres/gpumem=80G,gres/gpu:v100=1|CANCELLED by 7
503|2025-03-02T09:01:00|2025-03-02T09:01:00|Unknown|00:05:00|gres/gpu=1|RUNNING
504|2025-03-02T09:02:00|2025-03-02T09:02:00|2025-03-02T09:03:00|00:01:00|cpu=4,mem=8G|COMPLETED
505|2025-03-02T09:03:00|None|2025-03-02T09:04:00|00:00:00|gres/gpu=1|CANCELLED by 7
"""
FIXED_WIDTH = """\
JobID           JobName              Submit    Elapsed    AllocGRES
------------ ---------- ------------------- ---------- ------------
501              my job 2025-03-01T08:00:00 1-02:00:00   gpu:a100:2
501.exte+               2025-03-01T08:00:00 1-02:00:00        gpu:2
502                     2025-03-02T09:00:00   00:20:00    7696487:1
"""
SWF = """\
; MaxProcs: 16
501     0 -1 93600  2 -1 -1 4 3600 -1 1 1 1 -1 1 -1 -1 -1
501     0 -1   600  2 -1 -1 4 3600 -1 2 1 1 -1 1 -1 -1 -1
502 90000 -1  1200 -1 -1 -1 1 1200 -1 0 2 1 -1 1 -1 -1 -1
503 90001 -1    -1 -1 -1 -1 1 1200 -1 5 2 1 -1 1 -1 -1 -1
"""


def attempt(start, end, gpus):
    return {"start_time": f"2017-10-{start}", "end_time": end and f"2017-10-{end}", "detail": [{"gpus": ["g"]}] * gpus}


PHILLY = [
    {"submitted_time": "2017-10-02 01:00:00", "attempts": [attempt("02 01:00:00", "02 01:20:00", 1)]},
    {
        "submitted_time": "2017-10-01 00:00:00",
        "attempts": [attempt("01 01:00:00", "01 03:00:00", 2), attempt("02 00:00:00", "03 00:00:00", 2)],
    },
    {"submitted_time": "2017-10-03 00:00:00", "attempts": [attempt("03 00:00:00", None, 1)]},
    {"submitted_time": "2017-10-03 00:00:00", "attempts": []},
]


def sacct_job(job_id, state, submission, start, end, gpus):
    times = {"submission": submission, "start": start, "end": end, "elapsed": max(end - start, 0) if start else 0}
    allocated = [{"type": "cpu", "name": "", "count": 4}, {"type": "gres", "name": "gpumem", "count": 80}]
    allocated += [{"type": "gres", "name": name, "count": gpus} for name in ("gpu", "gpu:a100")]
    return {"job_id": job_id, "state": {"current": state}, "time": times, "tres": {"allocated": allocated}}


MARCH = 1_740_816_000
SACCT_JSON = {
    "meta": {},
    "errors": [],
    "jobs": [
        sacct_job(501, ["COMPLETED"], MARCH, MARCH + 10, MARCH + 93_610, 2),
        sacct_job(502, "FAILED", {"set": True, "number": MARCH + 90_000}, MARCH + 90_000, MARCH + 91_200, 1),
        sacct_job(503, ["RUNNING"], MARCH, MARCH, MARCH + 5, 1),
        sacct_job(504, ["CANCELLED"], MARCH, 0, MARCH + 5, 1),
        {"job_id": 505},
    ],
}


def submitted(first, second):
    return f"submit_time;gpus;duration\n{first};2;93600\n{second};1;1200\n"


def lasting(name, first, second):
    return f"submit_time;gpus;{name}\n0;2;{first}\n90000;1;{second}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *columns, throughputs=None):
        (tmp_path / "jobs").write_text(text, encoding="utf-8", newline="")
        return files.read_workload(tmp_path / "jobs", Columns(columns), throughputs or {}, 8)

    return read


@pytest.mark.parametrize(
    "case",
    [
        CLEAN,
        "\ufeffJobs of March\r\n\r\n" + CLEAN.upper().replace(",", "\t").replace("\n", "\r\n\r\n") + "Total\t9\t3\t9",
        "| Job ID | Arrival | # GPUs | Run time |\n|-|-|-|-|\n| 2 | 90 000 | 1 | 1200,0 |\n| 1 | 0 | 2 | 93.600 |\n",
        SACCT,
        SACCT.replace("\n", "|\n"),
        SACCT.replace("Elapsed", "Timelimit").replace("AllocTRES", "ReqTRES").replace("State", "Note"),
        FIXED_WIDTH,
        SWF,
        json.dumps(PHILLY),
        json.dumps(SACCT_JSON),
        FIXED_WIDTH.replace("    my job", "  日本ü"),
        '{"submit": 0, "gpus": 2, "duration": 93600.000}\n{"Submit": 9e4, "gpus": "1", "duration": 1200}',
        "name,num_gpu,pod_phase,creation_time,deletion_time,scheduled_time\na,2,Running,0,93610,10\n"
        "b,1,Failed,90000,91200,90000\nc,1,Pending,90001,90002,\n",
        "job_name,gpu_request,worker_num,submit_time,duration\na,1,2,0,93600\nb,0.5,1,90000,1200\n",
        ("plan_gpu,inst_num,start_time,duration\n50,4,0,93600\n25,1,90000,1200\n", "submit_time=start_time"),
        ("LM\ta, b\t93600\t2\t0.0\nLM\tc\t1200\t1\t90000.0\n", "duration=3", "gpus=4", "submit_time=5"),
        ("Queued,Cards,Wall\n0,2,1560\n25,1,20\n", "submit_time=queued:hours", "Cards=gpus", "duration=Wall:min"),
        ("submit,gpus,duration,status\n0,2,93600,pending\n90000,1,1200,pending\n", "state="),
        submitted("2025-03-01 08:00:00+01:00", "2025-03-02T08:00:00Z"),
        submitted("12/03/2025 08:00", "13/03/2025 09:00"),
        submitted("3/12/25 11:00 PM", "3/14/25 12:00 AM"),
        submitted("01.03.2025 08:00:00", "02.03.2025 09:00:00"),
        submitted("Sat Mar  1 08:00:00 PST 2025", "2 March 2025 9:00 PST"),
        submitted("1740816000", "1740906000"),
        submitted("0:00:00", "25:00:00"),
        (submitted("01/03/2025 08:00", "02/03/2025 09:00"), "submit_time=submit_time:dmy"),
        (submitted("1740816000000", "1740906000000"), "submit_time=submit_time:ms"),
        (submitted("45717,5", "45718,5416666667"), "submit_time=submit_time:days"),
        lasting("Duration (min)", "1560", "20"),
        lasting("runtime_hours", "26:00", "0:20"),
        lasting("duration", "1 day, 2:00:00", "0 days 00:20:00"),
        lasting("duration", "1d 2h", "PT20M"),
        lasting("duration", "93\uff1600", "1200\uff0e0"),
        lasting("duration", "PT25.5H30M", "0,25 hrs 5 mins"),
        submitted("1 March 2025 08:00 IST", "2 MARCH 2025 09:00 IST"),
        submitted("2025-03-29 08:00 Europe/Berlin", "2025-03-30 10:00 Europe/Berlin"),
        '"Submit\ntime",gpus,duration,note\n\n0,2,93600,"two\nlines",,\n90000,1,1200\n',
    ],
)
def test_every_form_of_a_workload_is_the_same_workload(read, case):
    workload, _ = read(case) if isinstance(case, str) else read(*case)
    assert [workload.submit_times.tolist(), workload.gpus.tolist(), workload.lengths.tolist()] == JOBS


def test_the_report_accounts_for_every_row_and_column(read):
    workload, report = read(SACCT + "506|2025-03-02T09:03:00|||00:10:00|gres/gpu=16|FAILED\n")
    assert workload.ids == ["501_1", "502"]
    assert report.startswith("Read 2 jobs from ")
    assert report.endswith(
        "Columns: id=JobID, submit_time=Submit, gpus=AllocTRES, duration=Elapsed, end_time=End. "
        "Skipped 2 as job steps (first: row 3); 2 as pending or running (first: row 5); 1 with no GPUs (row 8); "
        "1 with more than the 8 GPUs of --nodes and --gpus_per_node, up to 16 (row 10); 1 with no run time (row 9). "
        "Ignored columns: Start."
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (submitted("01/03/2025 08:00", "02/03/2025 09:00"), "row 2, column submit_time: .* day or the month first"),
        (submitted("13/03/2025", "03/13/2025"), "row 3, column submit_time: '03/13/2025' is not a date"),
        (submitted("2025-03-01 08:00", "2025-03-01 09:00Z"), "row 3, column submit_time: .* one time zone"),
        (submitted("2025-11-02 00:30 IST", "2025-11-02 01:30 CST"), "not in one time zone"),
        (submitted("2025-03-01 08:00 CET+1", "2025-03-01 09:00 CET+1"), "row 2, column submit_time: .* not a date"),
        (submitted("2025-03-01 08:00 Mars/Base", "2025-03-01 09:00Z"), "there is no time zone Mars/Base"),
        (submitted("2025-03-01 08:00", "600"), "row 3, column submit_time: '600' is not a date"),
        (submitted("2025-03-01 08:00", "now"), "row 3, column submit_time: 'now' is not a date"),
        (submitted("2025-03-01 08:00", "09:00"), "row 3, column submit_time: '09:00' is not a date"),
        (submitted("1 March 2025", "2 March"), "row 3, column submit_time: '2 March' is not a date"),
        (lasting("duration", "5", "1,2,3"), "row 3, column duration: '1,2,3' is not a number"),
        (lasting("duration", "5", "1e999"), "row 3, column duration: '1e999' is not a number"),
        (lasting("duration", "5", '"6'), "row 3, column 3: a quote opens here"),
        (lasting("duration", "5", "6\x007"), "it holds NUL bytes"),
        pytest.param(CLEAN + "\n" * 5_000_000, "the limits are 5,000,000 lines", id="lines"),
        (submitted("45717,5", "45718,25"), "could be a spreadsheet's date"),
        (submitted("1740816000000", "1740906000000"), "too large. Give its unit"),
        (submitted("0", "-5"), "row 3, column submit_time: -5 is before 0"),
        (lasting("duration", "1:30", "5"), "row 2, column duration: 1:30 could be hours or minutes"),
        (lasting("duration", "1.500", "5"), "row 2, column duration: 1.500 could be 1500 or 1.5"),
        (lasting("duration", "5", "soon"), "row 3, column duration: 'soon' is not a number"),
        (lasting("duration", "5", "-5"), "row 3, column duration: -5 is not a duration"),
        (lasting("iterations", "5", "5"), "row 2, column model: .* no duration, so --throughputs needs"),
        (lasting("batch_size", "5", "5"), "no column duration or iterations. It has submit_time, gpus, batch_size"),
        ("submit,gpus,start,end\n0,1,50,40\n", r"Skipped 1 with an end before the start \(row 2\)"),
        ("submit,gpus,GPUs,duration\n0,1,2,40\n", "column gpus: the column appears twice"),
        ('submit,gpus,duration,note\n0,1,5,"oops\n1,1,5,fine\n', "row 2, column 4: a quote opens here"),
        ("id,model,arrv_time,num_epochs\n1,wlm,0,5\n", "read by --trace"),
        (FIXED_WIDTH.replace("gpu:a100:2", "billing=8+"), "row 3, column AllocGRES: .* --parsable2"),
        (FIXED_WIDTH.replace("501.exte+", "50123456+"), "row 4, column JobID: .* --parsable2"),
        (SWF + "504 1 2\n", "line 6 has 3 fields"),
        (CLEAN.replace(",2,", ",0,").replace(",1,", ",0,"), "no jobs. Skipped 2 with no GPUs"),
        (SACCT.replace("2025-03-0", "day "), "row 2, column Submit"),
        ("[" * 100_000, "nested too deeply"),
        ("// mine\n" + json.dumps(PHILLY), "not valid JSON"),
    ],
)
def test_an_ambiguous_or_bad_workload_is_refused_with_its_place(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_text_stays_text(read):
    workload, _ = read("id,model,submit,gpus,duration\n007,NA,0,1,5\nnull,1.50,1,1,5\n1e3,True,2,1,5\n")
    assert (workload.ids, workload.models) == (["007", "null", "1e3"], ["NA", "1.50", "True"])


def test_a_job_with_a_table_is_measured_in_iterations(read):
    text = "submit,gpus,model,iterations,duration\n0,2,ResNet-50,700,1\n1,2,resnet50,,100\n2,2,other,700,100\n"
    workload, report = read(text, throughputs={"resnet50": {1: 2.0, 2: 3.0}})
    assert (workload.models, workload.lengths.tolist()) == (["resnet50", "resnet50", "other"], [700, 300, 100])
    assert "which keep their size: 1 (models 'other')" in report
    with pytest.raises(UserError, match="row 2, column gpus: --throughputs has no row for resnet50 on 2 GPUs"):
        read(text, throughputs={"resnet50": {1: 2.0}})


def test_a_row_that_looks_like_the_numbers_of_the_columns_is_a_job(read):
    assert len(read("1,2,3\n4,2,3\n", "submit_time=1", "gpus=2", "duration=3")[0]) == 2


@pytest.mark.parametrize("case", [("1,2,3", "gpus=2", "duration=3"), (SWF, "submit_time=")])
def test_a_file_without_a_header_needs_its_columns_too(read, case):
    with pytest.raises(UserError, match="has no column submit_time"):
        read(*case)


def test_a_workload_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_JOBS", 1)
    with pytest.raises(UserError, match="more than 1 jobs, which is the limit"):
        read(CLEAN)


def test_throughput_tables(tmp_path):
    path = tmp_path / "speeds.csv"
    path.write_text("Model;Num GPUs;Step time (s)\nQwen-1.5;1;0,5\nqwen 1.5;4;0,125\nqwen-15;1;4\nqwen-15;2;n/a\n")
    assert read_throughputs(path) == {"Qwen-1.5": {1: 2, 4: 8}, "qwen-15": {1: 0.25}}
    path.write_text("model,gpus,throughput\na,1,2\nA,1,3\n")
    with pytest.raises(UserError, match="row 3, column throughput: a second speed for a on 1 GPUs"):
        read_throughputs(path)


def test_a_folder_gives_its_tables_in_order(tmp_path, capsys):
    (tmp_path / "more").mkdir()
    for name in ("w10.csv", "w2.csv", "more/w1.tsv", ".hidden.csv", "README.txt"):
        (tmp_path / name).write_text(CLEAN)
    (tmp_path / "speeds.csv").write_text("model,gpus,throughput\na,1,2\n")
    workloads = load_workloads(WorkloadSettings(workload=str(tmp_path), throughputs=str(tmp_path / "speeds.csv")))
    assert [each.name.removeprefix(f"{tmp_path}/") for each in workloads] == ["more/w1.tsv", "w2.csv", "w10.csv"]
    assert "not read as workloads: 1, such as README.txt" in capsys.readouterr().err
