"""Whatever a parser of tfdist's own is given, it soon gives a result or a `UserError`."""

import contextlib
import json
import os
from unittest import mock

import numpy as np
import pytest

from tests.dl2 import test_files as dl2_files
from tests.fuzzing import fuzz
from tests.scheduler import test_files as workload_files
from tests.scheduler.test_logs import sacct
from tests.settings import test_constants
from tfdist import TrainingConfig, UserError
from tfdist.checkpoint import paths, writer
from tfdist.checkpoint.format import parse_header
from tfdist.cluster import spec
from tfdist.dl2.config import DL2Config
from tfdist.dl2.simulator.speed_file import read_speed_file
from tfdist.dl2.simulator.trace_file import read_trace
from tfdist.ppo.config import PPOConfig
from tfdist.scheduler.config import WorkloadSettings
from tfdist.scheduler.workloads.files import read_throughputs
from tfdist.scheduler.workloads.sources import load_workloads
from tfdist.settings import Sources, arguments, constants
from tfdist.training.rewind import rewind_metrics

# Python's own parser warns of odd escapes, and NumPy's warning would mean that a size got past the checks.
pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning", "error::RuntimeWarning")
JSON_WORDS = ["[]", "{}", "[[1]]", "true", '"x"', "0.5", "NaN", "Infinity", "9" * 400, '{"a":', "[1,"]


@pytest.fixture
def saved(tmp_path, monkeypatch):
    def save(text, name="file"):
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return tmp_path / name

    monkeypatch.chdir(tmp_path)
    return save


@pytest.fixture
def read_workload(saved):
    def read(text, *columns):
        (workload,) = load_workloads(WorkloadSettings(workload=str(saved(text)), columns=columns))
        assert np.isfinite(workload.submit_times).all() and (np.diff(workload.submit_times, prepend=0) >= 0).all()
        assert (workload.gpus > 0).all() and (workload.lengths > 0).all() and np.isfinite(workload.lengths).all()

    return read


@pytest.mark.parametrize("name", ["CLEAN", "SACCT", "FIXED_WIDTH", "SWF", "PHILLY", "SACCT_JSON"])
def test_workloads(read_workload, name):
    sample = getattr(workload_files, name)
    fuzz(read_workload, [sample if isinstance(sample, str) else json.dumps(sample)], JSON_WORDS, edits=150, runs=20)


def test_odd_sacct_rows(read_workload):
    fuzz(read_workload, ["\n".join(sacct(JobName="a|b\nc"))], ["|", "\n|", "Unknown"], edits=150, runs=20)


def test_dates(read_workload):
    samples = [
        "2025-03-01T08:00:00.5+01:00",
        "Sat Mar 01 2025 13:00:00 GMT+0100 (Central European Time)",
        "13/03/25 1:00 PM America/New_York",
    ]
    words = ["UTC", "CDT", "9999", "0001", "12-31", "24", "Dec", "Etc/", "+14"]
    header = "submit;start;end;gpus"
    fuzz(lambda date: read_workload(f"{header}\n{date};{date};2030-01-01 00:00Z;1"), samples, words)


def test_numbers_and_durations(read_workload):
    samples = ["1.234,5", "1 200", "2.5e3", "1-02:00:00", "1 day, 2:00:00.5", "1h 30m", "P1DT2H"]
    fuzz(
        lambda cell: read_workload(f"submit;gpus;duration\n{cell};1;{cell}\n0;{cell};5"), samples[:3], ["e308"], runs=10
    )
    fuzz(
        lambda cell: read_workload(json.dumps([{"submit": cell, "gpus": 1, "duration": cell}])),
        samples,
        ["days"],
        runs=20,
    )


def test_column_options(read_workload):
    samples = ["submit_time=1:hours,gpus=2,duration=3", "submit_time=1,gpus=2,workers=2,start_time=1:ms,end_time=3"]
    fuzz(lambda option: read_workload("1,2,3\n", *option.split(",")), samples, edits=150, runs=20)


def test_throughput_files(saved):
    samples = ["Model;GPUs;Step time\nQwen-1.5;1;0,5\nb;2;n/a\n", '[{"model": "a", "gpus": 1, "throughput": 2.5}]']
    fuzz(lambda text: read_throughputs(saved(text)), samples, JSON_WORDS)


def test_trace_files(saved):
    fuzz(lambda text: read_trace(saved(text)), [dl2_files.CLEAN, json.dumps(dl2_files.AS_JSON)], JSON_WORDS)


def test_speed_files(saved):
    samples = [dl2_files.SPEEDS, "Model;PS;Workers;Speed\nwlm;1;2;7,5\ndssm;2;1;9"]
    fuzz(lambda text: read_speed_file(saved(text)), samples, ["1+", "0x", "True", "1j"])


FLAGS = """\
# mine
--env_name = "Cart Pole"  # why
-seed 3 --hidden_sizes=8,1e2 --noatari_protocol \\
--run_dir=$'a\\n\\u00e9' --undefok=gone --gone --preset=cartpole
--env_kwargs='{
  "a": [1]
}'
"""
FLAG_WORDS = ["--flagfile=file", "--flagfile=~", " --seed=1", "\n--a='{", " --", "--no", "$'", "\\x", "\\0", "\\ud800"]


def test_flagfiles(saved):
    fuzz(
        lambda text: arguments.from_keywords(PPOConfig, "ppo", {"flagfile": saved(text)}),
        [FLAGS],
        FLAG_WORDS,
        edits=200,
    )


def test_command_lines(saved):
    sample = "--env_name a --Hidden-Sizes=8,1e2 --no-clip-rewards --clip_rewards False -seed 3"
    sample += ' --env_kwargs={"a":[1]} -- --preset taxi'
    fuzz(lambda line: arguments.parse(PPOConfig, line.split(" "), "ppo"), [sample], FLAG_WORDS, edits=100, runs=10)


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        ("parameters.py", test_constants.PARAMETERS + "A = [1]\nA.append(A)\nA += A\nB = 'b'\nNUM_AGENTS = 2\n"),
        ("rl_model.config", "NUM_AGENTS  3\nINPUTS_GATE  [('TYPE', True), ('PS', True)]\nADJUST_LR_STEPS = [4]\n"),
    ],
    ids=["module", "table"],
)
def test_files_of_constants(saved, name, sample):
    words = ["\nA.append(A)\n", "\nB += B\n", "\nA = [A]\n", "**9", "+1", "-", "not ", "A,", "0xf", "[]", "5", "f'{"]
    fuzz(lambda text: constants.read_constants(saved(text, name), DL2Config), [sample], words)


def test_headers():
    state = {"episodes": 1, "recent_returns": [1.0], "tfdist/saved": [{"name": "a", "keep": True, "sidecars": []}]}
    header = {"command": "ppo", "settings": {}, "step": 1, "env_steps": 2, "seconds": 0.5, "state": state}
    fuzz(parse_header, [json.dumps(header)], JSON_WORDS, edits=1000, refusal=ValueError)


@pytest.mark.parametrize("settings_class", [PPOConfig, DL2Config])
def test_stored_settings(settings_class):
    """Each is replaced by a value of every JSON type."""
    for name in settings_class.defaults():
        for value in (None, True, -1, 0.5, 10**400, "x", [], ["x"], [[0.5]], {"a": 1}):
            with contextlib.suppress(UserError):
                Sources(settings_class).over({name: value}, same_run=True)


def test_state_files(saved, tmp_path):
    def resume(text):
        saved(text, paths.STATE_FILE)
        assert sorted(prefix.name for prefix in paths.find(tmp_path)) == ["best", "model-1"]
        writer.write_state_file(tmp_path, ["model-1"])

    saved("", "model-1.index"), saved("", "best.index")
    sample = 'model_checkpoint_path: "C:\\\\old\\\\best"\nall_model_checkpoint_paths: "/old/model-1"\n'
    with mock.patch("os.fsync"):
        fuzz(resume, [sample], refusal=())


def resolve(variables, **flags):
    """Which task this process would be. Each sample names one, and so no host is looked up."""
    with mock.patch.dict(os.environ, {name: text.replace("\0", "") for name, text in variables.items()}):
        return spec.resolve(TrainingConfig(**flags))


def test_tf_config():
    cluster = {"ps": ["a:1"], "worker": ["b:1", "[::1]:2"], "chief": ["c:3"]}
    sample = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 1}})
    fuzz(lambda text: resolve({"TF_CONFIG": text}, job_name="worker"), [sample], JSON_WORDS)


def test_host_lists():
    fuzz(lambda hosts: resolve({}, ps_hosts="a:1", worker_hosts=hosts, job_name="ps"), ["b.c:2222, [::1]:2,0.0.0.0:3"])


@pytest.mark.parametrize("name", ["SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS"])
def test_slurms_variables(name):
    step = {"SLURM_STEP_NODELIST": "login,r[1-2]n[08-09,12]", "SLURM_STEP_TASKS_PER_NODE": "2(x6),1"}
    step |= {"SLURM_STEP_NUM_TASKS": "13", "SLURM_JOB_ID": "7", "SLURM_LOCALID": "0", "SLURM_NODEID": "1"}
    with mock.patch("tfdist.cluster.network.free_ports", lambda count: range(1, count + 1)):
        fuzz(lambda text: resolve(step | {name: text}), [step[name]], ["[1-9]", "999999999"], edits=150, runs=20)


def test_metrics_on_resume(saved):
    lines = [json.dumps({"step": step, "env_steps": 10 * step, "episode/return": 0.5}) + "\n" for step in (1, 2, 3)]

    def resume(text):
        path = saved(lines[0] + text)
        assert rewind_metrics(path, last_step=1) <= 1 and path.read_bytes().startswith(lines[0].encode())

    fuzz(resume, ["".join(lines[1:])], JSON_WORDS, refusal=())
