"""Trace files and speed files as people save them."""

import json

import pytest

from tests.dl2.support import job
from tfdist.dl2.simulator.settings import MAX_JOBS
from tfdist.dl2.simulator.speed_file import read_speed_file
from tfdist.dl2.simulator.trace_file import read_trace
from tfdist.errors import UserError

HEADER = "id,model,arrv_time,num_epochs,real_num_epochs\n"
CLEAN = HEADER + "1,vgg-16,0,28800,28000.5\n2,dssm,3,990.25,\n10,wlm,1,6900,6900\n"
JOBS = [job(1, "vgg-16", 0, 28800, 28000.5), job(2, "dssm", 3, 990.25), job(10, "wlm", 1, 6900)]
AS_JSON = [
    {"ID": 10, "model": "wlm", "arrv_time": 1.0, "num_epochs": "6900", "owner": "a"},
    {"id": 1, "model": "vgg-16", "arrv_time": 0, "num_epochs": 28800, "real_num_epochs": 28000.5},
    {"id": "2", "model": "dssm", "arrv_time": 3, "num_epochs": 990.25, "real_num_epochs": None},
]
SPEEDS = "('wlm', 'dist_sync', 32, 1, 2, [3.0, 4.5], [1.0], [0.5, 0.5])\n('dssm', 'dist_sync', 32, 2, 1, [9], [], [])"


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "file").write_bytes(text.encode(encoding))
        return tmp_path / "file"

    return save


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("28800", "28.800").replace("28000", "28.000"),
        CLEAN.replace("28800", '"28,800"'),
        "Jobs of March, all teams\n\n" + CLEAN.upper().replace("_", " ").replace("\n2", "\n,,,,\n\n2"),
        "note,num_epochs,real_num_epochs,arrv_time,model,id\nx,6900,,1,WLM,10\n,990.25,,3, dssm ,2\n"
        "y,2.88e4,28000.5,0.0,VGG_16,1",
        json.dumps(AS_JSON),
        "\n".join(map(json.dumps, AS_JSON)),
        CLEAN.replace("990.25,", "990.25,NA").replace(",3,", ",2.25,") + "# 4,wlm,0,5\n",
        json.dumps({"jobs": AS_JSON}),
    ],
)
def test_every_spelling_of_a_trace_is_the_same_trace(saved, text):
    assert read_trace(saved(text)) == JOBS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("dssm", "bert"), "row 3, column model: unknown model 'bert'.*--workload"),
        (CLEAN.replace(",3,", ",3e5,"), "row 3, column arrv_time: 3e5 is not a slot.*--workload"),
        (HEADER + '1,dssm,0,5,"6\n2,wlm,0,5,6\n', "row 2, column 5: a quote opens here"),
        ("id,submit_time,gpus,duration\n1,0,1,5", "has no column model.*--workload"),
        (CLEAN.replace(",3,", ",-1,"), "row 3, column arrv_time"),
        (CLEAN.replace("990.25", "0"), "row 3, column num_epochs"),
        (CLEAN.replace("990.25", "nan"), "row 3, column num_epochs: 'nan' is not a number"),
        (CLEAN.replace("990.25", ""), "row 3, column num_epochs: no value"),
        (CLEAN.replace("\n10", "\n2"), "row 4, column id: a second job"),
        (CLEAN.replace("28000.5", "28000,5"), "row 2, column 6: more cells"),
        ("id;model;arrv_time;num_epochs\n1;wlm;0;6.900", "row 2, column num_epochs: 6.900 could be 6900 or 6.9"),
        ("title\nid,model,num_epochs\n1,wlm,5", "row 2 has no column arrv_time"),
        (HEADER, "no jobs"),
        ('[{"id": 1, "model": "wlm", "arrv_time": 0, "num_epochs": true}]', "entry 1, column num_epochs"),
        ('[{"id": 1,', "line 1 column 11"),
    ],
)
def test_a_bad_trace_is_refused_with_its_place(saved, text, message):
    with pytest.raises(UserError, match=message):
        read_trace(saved(text))


def test_a_trace_says_what_it_read_and_ignored(saved, capsys):
    trace = read_trace(saved("id,model,arrv_time,num_epochs,real_epochs\n#7,wlm,0,5,9\n# A note\n8,wlm,0,5,9\n"))
    assert {each.id for each in trace} == {"#7", 8}
    said = capsys.readouterr().err
    assert "Read 2 jobs" in said and "Skipped 1 as comments (row 3). Ignored columns: real_epochs." in said


def test_ids_stay_text_unless_they_are_plain_numbers(saved):
    trace = read_trace(saved(HEADER + "".join(f"{name},wlm,0,5\n" for name in ("007", "7", "8.0", "NA", "1e3"))))
    assert {each.id for each in trace} == {"007", 7, 8, "NA", "1e3"}


def test_a_trace_past_the_limit_is_refused(saved):
    with pytest.raises(UserError, match=f"more than {MAX_JOBS} jobs"):
        read_trace(saved(HEADER + "1,wlm,0,5\n" * (MAX_JOBS + 1)))


def test_unreadable_files_are_refused(saved, tmp_path):
    with pytest.raises(UserError, match="not UTF-8"):
        read_trace(saved(CLEAN, "utf-16"))
    with pytest.raises(UserError, match="cannot read"):
        read_trace(tmp_path / "absent.csv")


def test_speed_file(saved):
    assert read_speed_file(saved(f"\ufeff# measured\r\n\r\n{SPEEDS}\r\n")) == ((6, 2, 1, 9.0), (7, 1, 2, 7.5))
    assert read_speed_file(saved("Model;PS;Workers;Speed\nwlm;1;2;7,5\ndssm;2;1;9")) == read_speed_file(saved(SPEEDS))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SPEEDS + "\nprint('run')", "line 3: expected eight fields"),
        (SPEEDS.replace("[9]", "[9,5]"), "line 2: 2 speeds for 1 workers"),
        (SPEEDS.replace("[9]", "[-9]"), "line 2: the sixth field"),
        (SPEEDS + "\n" + SPEEDS.replace("4.5", "5"), "line 3, column speed: a second speed for wlm"),
        ("", "is empty"),
        ("gpus,speed\n1,2", "has no column model, workers.*--workload"),
        (SPEEDS.replace("wlm", "mine"), "line 1, column model: unknown model 'mine'.*--workload"),
    ],
)
def test_a_bad_speed_file_is_refused_with_its_line(saved, text, message):
    with pytest.raises(UserError, match=message):
        read_speed_file(saved(text))
