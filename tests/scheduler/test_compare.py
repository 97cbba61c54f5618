"""`tfdist dl2_compare`, and the published figures."""

import csv
import json
import subprocess
import sys

import pytest

from tests.helpers import tfdist
from tests.scheduler.support import reference
from tfdist.scheduler.config import ELASTIC, RIGID, WorkloadSettings
from tfdist.scheduler.simulator.simulation import simulate, summarise
from tfdist.scheduler.workloads.sources import load_workloads

JOBS = "id,submit_time,gpus,model,duration\n=1+1,10,4,$\\frac$,200\nb,100,1,@x,20\n"
SCHEDULERS = """
def newest(jobs, cluster):
    print("thinking")
    return {jobs[-1].id: jobs[-1].requested}

class Oldest:
    def __call__(self, jobs, cluster):
        return [job.requested if job is jobs[0] else 0 for job in jobs]

def greedy(jobs, cluster): return [job.requested for job in jobs]
def resizes(jobs, cluster): return [3]
def stranger(jobs, cluster): return {"nobody": 1}
def forgets(jobs, cluster): pass
def short(jobs, cluster): return []
def words(jobs, cluster): return ["4"]
def idle(jobs, cluster): return {}
def crashes(jobs, cluster): return 1 / 0
"""


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "jobs.csv").write_text(JOBS)
    (tmp_path / "my_schedulers.py").write_text(SCHEDULERS)
    yield lambda *flags, status=0: tfdist("dl2_compare", "--workload=jobs.csv", "--nodes=1", *flags, status=status)
    sys.modules.pop("my_schedulers", None)


def test_own_schedulers_stand_beside_the_built_in_ones(compare, tmp_path):
    pytest.importorskip("matplotlib")
    own = "my_schedulers:newest", "my_schedulers:Oldest"
    result = compare(f"--scheduler={','.join(own)}", "--json", "--jobs_out=out.csv", "--plot=plot.svg")
    figures = json.loads(result.out)
    assert list(figures) == [*RIGID, *own, "bound_alone"]
    assert (figures[own[0]], figures[own[1]]) == (figures["srtf"], figures["fifo"])
    assert (figures["srtf"]["mean_jct"], figures["bound_alone"]["mean_jct"]) == (220, (280 + 70) / 2)
    assert "Read 2 jobs from jobs.csv" in result.err
    with (tmp_path / "out.csv").open() as file:
        rows = [(row["id"], row["model"], row["jct"]) for row in csv.DictReader(file) if row["scheduler"] == "srtf"]
    assert rows == [("'=1+1", "$\\frac$", "370"), ("b", "'@x", "70")]
    drawn = (tmp_path / "plot.svg").read_text()
    assert all(words in drawn for words in ("srtf: mean 220.0", "Queue", "GPUs in use"))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("greedy", "at 120 s of jobs.csv, gave out 5 GPUs, and the cluster has 4"),
        ("resizes", "gave job =1+1 3 GPUs; it can have 0, or 4"),
        ("stranger", "'nobody', which is not the id of an active job"),
        ("forgets", "returned NoneType"),
        ("short", "returned 0 counts for 1 jobs"),
        ("words", "'4', which is not a number"),
        ("idle", "never finishes job =1+1"),
        ("crashes", "in crashes"),
    ],
)
def test_a_wrong_answer_is_explained_and_the_others_are_printed(compare, function, message):
    result = compare(f"--scheduler=my_schedulers:{function}", "--baselines=fifo", status=2)
    assert message in result.err
    assert [line.split()[0] for line in result.out.splitlines()] == ["Scheduler", "fifo", "bound_alone"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--scheduler=my_schedulers", "write module:function"),
        ("--scheduler=absent:newest", "cannot import absent"),
        ("--scheduler=my_schedulers:newst", "Did you mean newest?"),
        ("--columns=gpu=Cards", "Did you mean gpus?"),
        ("--columns=gpus=Cards", "has no column 'Cards'"),
        ("--cluster_num_nodes=8", "has no effect with --workload"),
        ("--jobs_out=jobs.csv", "which this command reads"),
        ("--jobs_out=absent/out.csv", "there is no folder"),
    ],
)
def test_bad_flags_are_refused(compare, tmp_path, flag, message):
    assert message in compare(flag, status=2).err
    assert (tmp_path / "jobs.csv").read_text() == JOBS


def test_the_general_clusters_flags_need_a_workload():
    assert "Add --workload" in tfdist("dl2_compare", "--nodes=4", status=2).err


def test_the_generated_workload_is_contended():
    rows = tfdist("dl2_compare", "--workload=generated", "--json").json()
    jcts = {name: row["mean_jct"] for name, row in rows.items()}
    assert list(jcts) == [*RIGID, *ELASTIC, "bound_alone"]
    assert 1.3 * jcts["bound_alone"] < jcts["elastic_known"] < jcts["tiresias"] < jcts["fifo"]


@pytest.mark.parametrize("load", ["load-0.5", "load-1.0", "load-2.0"])
def test_every_figure_of_every_workload_matches_the_reference(load):
    expected = json.loads(reference("reference.json").read_text())["general_model"]["eval"][load]
    settings = WorkloadSettings(workload=str(reference(f"eval/{load}")), throughputs=str(reference("throughputs.csv")))
    workloads = load_workloads(settings)
    for name in (*RIGID, *ELASTIC):
        outcomes = [simulate(settings, workload, name) for workload in workloads]
        figures = {f"workload-{number}": summarise([each]) for number, each in enumerate(outcomes, start=1)}
        for key, row in (figures | {"all": summarise(outcomes)}).items():
            assert row == pytest.approx(expected[name][key], abs=1e-3), (name, key)


def test_tiresiass_own_workload_matches_the_reference():
    expected = json.loads(reference("reference.json").read_text())["general_model"]["by_duration"]["public/60_job.csv"]
    figures = tfdist("dl2_compare", f"--workload={reference('public/60_job.csv')}", "--nodes=4", "--json").json()
    for name in RIGID:
        assert {metric: figures[name][metric] for metric in expected[name]} == pytest.approx(expected[name], abs=1e-3)


@pytest.mark.slow
def test_the_whole_philly_trace_runs_with_a_long_queue():
    result = tfdist("dl2_compare", f"--workload={reference('public/philly.csv')}", "--nodes=32", "--json")
    assert "Read 82,247 jobs" in result.err
    jcts = {name: row["mean_jct"] for name, row in result.json().items()}
    assert jcts["bound_alone"] < jcts["srtf"] < jcts["tiresias"] < jcts["fifo"]
    assert result.json()["fifo"]["gpu_hours"] == pytest.approx(3_521_082_502 / 3600, rel=2e-3)


def test_the_simulators_are_made_without_tensorflow_or_pandas():
    code = """
import sys, gymnasium
for name in ("ClusterScheduling", "GpuCluster"):
    gymnasium.make(f"tfdist:tfdist/{name}-v0")
print(sorted({"tensorflow", "pandas"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
