"""Tasks started one by one, as on several machines."""

import contextlib
import json
import signal
import sys

import pytest

from tests.cluster.running import assert_gone, assert_one_curve, host_flags, next_line, start_toy
from tests.helpers import ROOT, Process, metrics, wait_until
from tfdist.cluster.network import free_ports


class Tasks(contextlib.ExitStack):
    def __init__(self, folder, *flags):
        super().__init__()
        self.folder, self.flags, self.count = folder, flags, 0

    def start(self, job, index, *flags):
        self.count += 1
        task = [f"--job_name={job}", f"--task_index={index}"]
        return self.enter_context(start_toy(self.folder, *self.flags, *task, *flags, name=f"{job}{self.count}"))


@pytest.mark.slow
def test_a_run_outlives_each_kind_of_task(tmp_path):
    with Tasks(tmp_path, *host_flags(1, 3), "--pause=0.05", "--recovery_secs=0.5", "--simulator") as tasks:
        ps, chief = tasks.start("ps", 0, "--peer_timeout=100"), tasks.start("worker", 0, "--peer_timeout=4")
        next_line(tmp_path, chief, lambda line: line["workers"] == 1)
        assert "Training without worker 1 at localhost" in chief.output

        # Worker 2 joins under its own index while worker 1 stays away.
        worker = tasks.start("worker", 2, "--peer_timeout=100")
        next_line(tmp_path, chief, lambda line: set(line["by"]) == {0, 2})
        worker.popen.send_signal(signal.SIGSTOP)
        next_line(tmp_path, chief, lambda line: line["workers"] == 1)
        assert "has been silent for 4 s" in chief.output
        worker.popen.send_signal(signal.SIGCONT)
        next_line(tmp_path, chief, lambda line: set(line["by"]) == {0, 2})

        # One that is told something else is left out, and knows why.
        rebel = tasks.start("worker", 1, "--pause=0.5")
        assert rebel.wait() == 2
        assert "--pause is 0.5 here and 0.05 there" in rebel.output
        next_line(tmp_path, chief, lambda line: set(line["by"]) == {0, 2})

        children = chief.children()
        assert len(children) >= 4  # The worker, its simulator, the reaper and the coordinator.
        chief.popen.kill()
        assert_gone(children)
        chief = tasks.start("worker", 0, "--peer_timeout=100", "--startup_timeout=100")
        late = tasks.start("worker", 1)
        line = next_line(tmp_path, chief, lambda line: line["workers"] == 3 and worker.pid in line["pids"])
        assert "Resuming from" in chief.output

        ps.popen.kill()
        wait_until(lambda: "ps 0 at localhost" in chief.output.split("Resuming from")[-1], explain=lambda: chief.output)
        ps = tasks.start("ps", 0)
        next_line(tmp_path, chief, lambda now: now["chief"] != line["chief"] and now["step"] > line["step"])
        assert "fresh weights" not in chief.output

        simulators = worker.children()
        chief.popen.terminate()
        assert [task.wait() for task in (chief, ps, worker, late)] == [0] * 4, chief.output
        assert_gone(simulators)
    assert_one_curve(tmp_path / "run")


@pytest.mark.slow
def test_the_scripts_run_the_thought_game_from_tf_config_with_a_separate_chief(tmp_path):
    chief, ps, worker = (f"127.0.0.1:{port}" for port in free_ports(3))
    cluster = {"master": [chief], "ps": [ps], "worker": [worker]}
    # The proxy is a port that nothing listens on.
    proxy = {name: f"http://127.0.0.1:{free_ports(1)[0]}" for name in ("http_proxy", "https_proxy")}

    def start(script, job, *flags):
        env = {
            "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": job, "index": 0}}),
            "no_proxy": "",
            **proxy,
        }
        (tmp_path / job).mkdir()
        return Process([ROOT / script, "thought_game", *flags], tmp_path / f"{job}.txt", env, cwd=tmp_path / job)

    with (
        start("run_ps.sh", "ps") as ps,
        start("run_worker.sh", "worker") as worker,
        start("run_worker.sh", "master", "--train_iters=2", "--num_for_update=20") as chief,
    ):
        assert [task.wait() for task in (chief, ps, worker)] == [0, 0, 0], chief.output
    (run_dir,) = (tmp_path / "master").glob("model/*_mini")
    assert [line["games"] for line in metrics(run_dir)] == [20, 40]
    assert list((tmp_path / "master").glob("logs/*_mini/events.out.tfevents.*"))
    assert not [*(tmp_path / "ps").iterdir(), *(tmp_path / "worker").iterdir()]  # Only the chief needs a disk.


@pytest.mark.slow
def test_peers_that_never_start_are_named(tmp_path):
    with Tasks(tmp_path, "--startup_timeout=4") as tasks:
        flags = host_flags(1, 1)
        ps = tasks.start("ps", 0, *flags)
        assert ps.wait() == 1
        assert "the chief, worker 0 at localhost" in ps.output
        assert "4 s (--startup_timeout)" in ps.output

        patient = tasks.start("worker", 0, *host_flags(1, 1), "--startup_timeout=600", f"--run_dir={tmp_path}/other")
        chief = tasks.start("worker", 0, *flags)
        assert chief.wait() == 1
        assert f"tfdist: ps 0 at {flags[0].split('=')[1]} did not answer within 4 s" in chief.output
        wait_until(lambda: "Waiting up to" in patient.output)
        children = patient.children()
        patient.popen.send_signal(signal.SIGINT)
        assert patient.wait(30) == 0
        assert_gone(children)
        assert "Traceback" not in ps.output + chief.output + patient.output


@pytest.mark.slow
def test_tasks_leave_when_their_chief_is_gone_and_conflicts_stop_a_start(tmp_path):
    with Tasks(tmp_path, *host_flags(1, 1), "--pause=0.05") as tasks:
        ps, chief = tasks.start("ps", 0, "--units=5"), tasks.start("worker", 0)
        assert (chief.wait(), ps.wait()) == (2, 2)
        assert "ps 0 disagrees with the chief: --units is 5 here and 4 there" in chief.output

        ps, chief = tasks.start("ps", 0, "--peer_timeout=3"), tasks.start("worker", 0)
        next_line(tmp_path, chief)
        chief.popen.kill()
        assert ps.wait() == 1
        assert "has not answered for 3 s (--peer_timeout)" in ps.output


FIRST_MESSENGER_HANGS = """
import os, time
import tfdist
from tests.toy import Toy
from tfdist.cluster import supervisor

def hang_once(*arguments, dismiss=supervisor.dismiss):
    if not os.path.exists("hung"):
        os.mkdir("hung")
        time.sleep(1000)
    return dismiss(*arguments)

supervisor.dismiss, supervisor._MESSENGER_SECONDS = hang_once, 2
tfdist.main(Toy)
"""


def test_tasks_are_dismissed_although_the_first_messenger_hangs(tmp_path):
    (tmp_path / "chief.py").write_text(FIRST_MESSENGER_HANGS)
    with Tasks(tmp_path, *host_flags(1, 1)) as tasks:
        ps = tasks.start("ps", 0)
        own = ["--job_name=worker", "--max_seconds=0.1", f"--run_dir={tmp_path}/run", f"--control={tmp_path}"]
        argv = [sys.executable, "chief.py", *tasks.flags, *own]
        chief = tasks.enter_context(Process(argv, tmp_path / "chief.txt", cwd=tmp_path, fork=True))
        assert (chief.wait(), ps.wait()) == (0, 0), chief.output + ps.output
    assert (tmp_path / "hung").exists()
