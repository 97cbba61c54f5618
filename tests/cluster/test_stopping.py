"""Every way of stopping a cluster saves it, and whatever an environment does to its worker's process is survived."""

import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.cluster.running import assert_gone, assert_saved_all, child_named, host_flags, next_line, run_at, start_toy
from tests.helpers import ROOT, Process, metrics, wait_until

ONLY_FINAL_SAVES = ["--pause=0.02", "--recovery_secs=1000"]
UNRULY = """
import multiprocessing, signal, threading
assert threading.current_thread() is threading.main_thread()
signal.signal(signal.SIGINT, lambda *_: os._exit(9))
os.chdir("/")
helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
helper.start()
helper.terminate()
helper.join()
multiprocessing.get_context("fork").Process(target=time.sleep, args=[600]).start()  # It inherits the task's port.
print("UNRULY", helper.exitcode, flush=True)
"""
DIE_PRINTING = "import tqdm; tqdm.tqdm.get_lock().acquire(); import ctypes; ctypes.string_at(0)"


@pytest.mark.slow
def test_the_only_worker_may_misbehave_and_die_and_two_ctrl_cs_save(tmp_path):
    with start_toy(tmp_path, "--num_workers=1", *ONLY_FINAL_SAVES) as process:
        line = next_line(tmp_path, process)
        run_at(tmp_path, "collecting", UNRULY)
        wait_until(lambda: "UNRULY -15" in process.output, explain=lambda: process.output)
        for code, words in [(DIE_PRINTING, "was killed by SIGSEGV"), ("os._exit(2)", "exited abruptly with status 2")]:
            run_at(tmp_path, "collecting", code)
            before = line
            line = next_line(tmp_path, process, lambda now, before=before: now["pids"][0] != before["pids"][0])
            resumed_at = int(re.findall(r"Resuming from .* at step (\d+)", process.output)[-1])
            assert words in process.output and resumed_at > before["step"]

        os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(2)
        os.killpg(process.pid, signal.SIGCONT)
        suspended_at = len(metrics(tmp_path / "run")) - 1
        next_line(tmp_path, process, lambda now: now["step"] > suspended_at + 1)
        seconds = [line["seconds"] for line in metrics(tmp_path / "run")[suspended_at:]]
        assert max(seconds[1] - seconds[0], seconds[2] - seconds[1]) < 2

        children = process.children()
        run_at(tmp_path, "ending", "time.sleep(1)")
        for _ in range(3):
            os.killpg(process.pid, signal.SIGINT)
            time.sleep(0.15)
        assert process.wait() == 0, process.output
    assert_gone(children)
    assert_saved_all(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("os.killpg(0, 1)", 0, "Stopped at step"),
        ("import signal; os.kill(os.getppid(), signal.SIGUSR1)", 0, "Stopped at step"),
        ("import signal; os.killpg(0, signal.SIGUSR2)", 0, "Stopped at step"),
        ("sys.exit(75)", 75, ""),
        ("import tensorflow as tf; tf.ones(2) + tf.ones(3)", 1, "InvalidArgumentError"),
    ],
)
def test_signals_and_failing_hooks_save(tmp_path, code, status, words):
    with start_toy(tmp_path, "--num_workers=1", *ONLY_FINAL_SAVES) as process:
        next_line(tmp_path, process)
        run_at(tmp_path, "stepping", code)
        assert process.wait() == status, process.output
    assert words in process.output and "Resuming" not in process.output
    assert_saved_all(tmp_path / "run")


@pytest.mark.slow
def test_ctrl_c_saves_when_it_has_ended_tee_first(tmp_path):
    flags = [f"--run_dir={tmp_path}/run", "--num_workers=1", *ONLY_FINAL_SAVES]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True, "cwd": ROOT}
    with subprocess.Popen([sys.executable, "-m", "tests.toy", *flags], **options) as process:
        try:
            wait_until(lambda: metrics(tmp_path / "run"))
            process.stdout.close()
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait(120) == 0
        finally:
            process.kill()
    assert_saved_all(tmp_path / "run")


@pytest.mark.slow
def test_one_process_that_crashes_says_so(tmp_path):
    run_at(tmp_path, "updating", "os.kill(os.getpid(), 9)")
    with start_toy(tmp_path, "--num_workers=0") as process:
        assert process.wait() == -signal.SIGKILL
        wait_until(lambda: "the process has died. Running again resumes" in process.output, 20)


@pytest.mark.slow
def test_a_ps_refuses_a_second_job_and_a_run_saves_when_its_only_worker_stays_away(tmp_path):
    ps_hosts, worker_hosts = host_flags(1, 1)
    other = tmp_path / "other"
    other.mkdir()
    flags = [ps_hosts, worker_hosts, *ONLY_FINAL_SAVES, "--max_restarts=0"]
    with (
        start_toy(tmp_path, *flags, "--job_name=ps", name="ps") as ps,
        start_toy(tmp_path, *flags, "--job_name=worker") as chief,
    ):
        line = next_line(tmp_path, chief)
        with start_toy(other, ps_hosts, host_flags(1, 1)[1], "--job_name=worker", "--steps=3") as intruder:
            assert intruder.wait() == 2, intruder.output
        assert "belongs to another run, whose chief is at" in intruder.output
        assert not metrics(other / "run")
        time.sleep(1)  # A dismissed task leaves within this time.
        assert next_line(tmp_path, chief)["chief"] == line["chief"]
        run_at(tmp_path, "collecting", "os._exit(0)")
        assert (chief.wait(), ps.wait()) == (1, 1), chief.output
    assert_saved_all(tmp_path / "run")


@pytest.mark.slow
def test_a_hung_worker_is_named_and_a_result_that_cannot_be_sent_is_refused(tmp_path):
    run_at(tmp_path, "starting", "from tfdist.cluster import executor; executor.STALL_SECONDS = 3")
    with start_toy(tmp_path, "--num_workers=2", *ONLY_FINAL_SAVES) as process:
        next_line(tmp_path, process)
        held = tmp_path / "held.collecting"
        run_at(tmp_path, "collecting", "")
        holder = int(wait_until(lambda: held.exists() and held.read_text()))
        index = psutil.Process(holder).name().removeprefix("tfdist-worker")
        named = rf"Still waiting for worker {index}, after \d+ s in collect, at .*toy\.py:\d+"
        wait_until(lambda: re.search(named, process.output), explain=lambda: process.output)
        run_at(tmp_path, "collecting", "from tfdist.cluster import rpc; rpc._MAX_BYTES = 1")
        held.unlink()
        assert process.wait() == 2, process.output
    assert "the result of collect would be" in process.output
    assert_saved_all(tmp_path / "run")


# TensorFlow's tasks forget a coordinator after ten minutes without a call. Here they do after two seconds.
FORGETFUL = """
import os, tfdist
from tensorflow.python.eager.context import Context
from tests.toy import Toy

class Learner(Toy):
    def step(self, session):
        session.wait([session.submit_to(0, "update", trains=["count"], step=session.step)])
        return tfdist.Report(extras={"chief": os.getpid()})

Context.set_server_def.__defaults__ = (2,)
tfdist.main(Learner)
"""


@pytest.mark.slow
def test_a_run_goes_on_after_a_suspension_so_long_that_its_tasks_forget_the_coordinator(tmp_path):
    (tmp_path / "forgetful.py").write_text(FORGETFUL)
    flags = [f"--run_dir={tmp_path}/run", f"--control={tmp_path}", "--num_workers=1"]
    with Process([sys.executable, tmp_path / "forgetful.py", *flags], tmp_path / "log.txt", fork=True) as process:
        before, chief = next_line(tmp_path, process), child_named(process, "chief")
        suspend = f"import signal; os.kill({chief.pid}, signal.SIGSTOP); time.sleep(5); "
        run_at(tmp_path, "updating", f"{suspend}os.kill({chief.pid}, signal.SIGCONT); time.sleep(1)")
        next_line(tmp_path, process, lambda now: now["chief"] != before["chief"])
    assert "The coordinator lost the cluster" in process.output
