"""One local cluster meets every fault at every phase, and must go on counting where it was."""

import signal

import pytest

from tests.cluster.running import assert_gone, assert_one_curve, child_named, next_line, start_toy
from tests.helpers import wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("matrix")
    flags = ["--num_ps=2", "--num_workers=2", "--pause=0.05", "--peer_timeout=3", "--recovery_secs=0.5"]
    with start_toy(folder, *flags, "--each", "--max_restarts=100") as process:
        yield folder, process
        children = process.children()
        process.popen.terminate()
        assert process.wait() == 0, process.output
    assert_gone(children)
    assert_one_curve(folder / "run")


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda fault: fault.name)
@pytest.mark.parametrize("phase", ["starting", "collecting", "between_sums", "updating", "saving"])
@pytest.mark.parametrize("task", ["worker", "ps1", "chief"])
def test_training_goes_on(cluster, task, phase, fault):
    folder, process = cluster
    before = next_line(folder, process, lambda line: line["workers"] == 2 and line["step"] > 5)
    held = folder / f"held.{phase}"
    (folder / f"trap.{phase}").touch()
    if phase == "starting":
        child_named(process, "chief").kill()
    holder = int(wait_until(lambda: held.exists() and held.read_text(), explain=lambda: process.output))
    if task == "worker":  # The one that holds the unit, where there is one.
        workers = [child_named(process, f"worker{index}") for index in range(2)]
        victim = next((worker for worker in workers if worker.pid == holder), workers[1])
    else:
        victim = child_named(process, task)
    coordinator = child_named(process, "chief")
    victim.send_signal(fault)
    held.unlink()

    def recovered(line):
        return line["chief"] not in (coordinator.pid, before["chief"]) and len(set(line["by"])) == 2

    next_line(folder, process, lambda line: recovered(line) and line["step"] > before["step"])
    assert_gone([victim, coordinator])
    assert process.output.count("fresh weights") == 1
