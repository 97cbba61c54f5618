"""Real clusters of the toy system."""

import contextlib
import sys

import psutil

from tests.helpers import ROOT, Process, events, metrics, wait_until
from tfdist import load_checkpoint
from tfdist.cluster.network import free_ports


def start_toy(folder, *flags, name="log", **options):
    argv = [sys.executable, ROOT / "tests" / "toy.py", f"--run_dir={folder}/run", f"--control={folder}", *flags]
    return Process(argv, folder / f"{name}.txt", fork=True, **options)


def host_flags(ps, workers):
    hosts = [f"localhost:{port}" for port in free_ports(ps + workers)]
    return [f"--ps_hosts={','.join(hosts[:ps])}", f"--worker_hosts={','.join(hosts[ps:])}"]


def child_named(process, name):
    def find():
        for child in process.children():
            with contextlib.suppress(psutil.Error):
                if child.name() == f"tfdist-{name}" and child.status() != psutil.STATUS_ZOMBIE:
                    return child
        return None

    return wait_until(find, explain=lambda: process.output)


def next_line(folder, process, condition=lambda line: True):
    """Waits for a line of metrics that was not there before and meets the condition."""
    before = metrics(folder / "run")[-1:]

    def found():
        assert process.popen.poll() is None, process.output
        latest = metrics(folder / "run")[-1:]
        return latest != before and latest and condition(latest[0]) and latest[0]

    return wait_until(found, explain=lambda: process.output)


def run_at(folder, phase, code):
    """Has the next process that reaches the phase run the code."""
    (folder / "code").write_text(code)
    (folder / "code").rename(folder / f"trap.{phase}")


def assert_saved_all(run_dir):
    """The newest checkpoint has every step that the metrics have."""
    assert load_checkpoint(run_dir).step == len(metrics(run_dir)) > 0
    assert_one_curve(run_dir)


def assert_gone(processes):
    def alive():
        found = []
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return found

    wait_until(lambda: not alive(), 20, lambda: str(alive()))


def assert_one_curve(run_dir):
    """Every step once and in order, in the metrics and in TensorBoard's own reader."""
    steps = [line["step"] for line in metrics(run_dir)]
    assert steps == list(range(len(steps)))
    assert [(point.step, point.value) for point in events(run_dir).Scalars("count")] == [(step, step) for step in steps]
