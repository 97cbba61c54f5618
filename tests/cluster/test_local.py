"""A whole cluster from one command."""

import json
import os
import signal
import socket
import sys

import pytest

from tests.cluster.running import (
    assert_gone,
    assert_one_curve,
    assert_saved_all,
    child_named,
    next_line,
    run_at,
    start_toy,
)
from tests.helpers import Process, metrics, tfdist


def test_ctrl_c_saves_and_a_cluster_of_another_size_resumes(tmp_path):
    with start_toy(
        tmp_path, "--num_workers=2", "--simulator", "--units=12", "--slow_worker=1", "--pause=0.02"
    ) as first:
        next_line(tmp_path, first, lambda line: line["step"] >= 2)
        workers = {child_named(first, f"worker{index}").pid for index in range(2)}
        children = first.children()
        os.killpg(first.pid, signal.SIGINT)  # As a terminal does.
        assert first.wait() == 0, first.output
    assert_gone(children)
    lines = metrics(tmp_path / "run")
    assert f"Stopped at step {len(lines)}," in first.output
    assert {pid for line in lines for pid in line["pids"]} == workers
    units = [worker for line in lines for worker in line["by"]]
    assert units.count(0) > 2 * units.count(1) > 0  # The slow worker gets less to do, and holds nobody up.

    with start_toy(
        tmp_path, "--num_ps=2", "--num_workers=1", f"--steps={len(lines) + 2}", "--profile_step=0"
    ) as second:
        assert second.wait() == 0, second.output
    assert f"model.ckpt-{len(lines)} at step {len(lines)}." in second.output
    assert list(tmp_path.glob("run/plugins/profile/*/*.xplane.pb"))
    assert_one_curve(tmp_path / "run")


@pytest.mark.slow
def test_restarts_are_bounded_and_a_second_trainer_is_refused(tmp_path):
    with start_toy(tmp_path, "--num_workers=1", "--max_restarts=1", "--pause=0.05", "--simulator") as process:
        line = next_line(tmp_path, process)
        refusal = tfdist("thought_game", f"--run_dir={tmp_path}/run", "--num_workers=0", status=2)
        assert "another trainer is running" in refusal.err
        worker = child_named(process, "worker0")
        simulators = worker.children()
        worker.kill()
        assert_gone(simulators)
        next_line(tmp_path, process, lambda now: now["pids"][0] != line["pids"][0])
        children = process.children()
        child_named(process, "worker0").kill()
        assert process.wait() == 1
    assert_gone(children)
    assert "was killed by SIGKILL, and --max_restarts=1 is used up. Run again to resume" in process.output
    assert_saved_all(tmp_path / "run")


def test_a_failing_environment_shows_its_own_traceback(tmp_path):
    with start_toy(tmp_path, "--num_workers=1", "--failures=100", "--max_env_restarts=2") as process:
        assert process.wait() == 1
    assert process.output.count("Rebuilding its environments") == 2
    assert "tfdist: worker 0 failed" in process.output
    assert 'raise RuntimeError("the simulator broke")' in process.output
    assert (tmp_path / "run" / "model.ckpt-3.index").exists()


def test_workers_that_have_too_few_threads_to_wait_for_each_other_are_refused(tmp_path):
    """As on a cluster started by hand, whose program runs an op as it is imported."""
    run_at(tmp_path, "starting", "tfdist.cluster.tensorflow_setup.inter_op_threads = lambda: 0")
    with start_toy(tmp_path, "--num_workers=2", "--each", "--steps=1") as process:
        assert process.wait() == 2, process.output
    assert "give every task TF_NUM_INTEROP_THREADS=" in process.output


def test_a_taken_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        result = tfdist("thought_game", f"--port_num={port}", "--open_ports", f"--run_dir={tmp_path}", status=2)
    assert f"tfdist: ps 0 cannot listen on port {port}: Address already in use" in result.err


PLACEMENT = """
import json, numpy as np, tfdist

class Descend(tfdist.Worker):
    def work(self):
        replica = self.context.replicas["net"]
        replica.apply(replica.params(), 0.5)

class Placed(tfdist.System):
    name, worker_class, last_step = "placed", Descend, 1

    @classmethod
    def groups(cls, config):
        weights = {name: np.full(size, size, np.float32) for size, name in enumerate("abcde", start=1)}
        return [tfdist.Group("net", weights, tfdist.Adam(), apply_on_ps=True)]

    def step(self, session):
        session.wait([session.submit("work", trains=["net"])])
        executor = session._executor
        shared, (unit,) = executor.groups["net"], executor._units.values()
        graph = unit.graph.as_graph_def()
        nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
        print("FOUND", json.dumps({
            "strategy": type(executor._strategy).__name__,
            "weights": [variable.device for variable in shared.weights.values()],
            "slots": [[variable.device for variable in slot.values()] for slot in shared.slots.values()],
            "adam": [node.device for node in nodes if node.op == "ResourceApplyAdam"],
            "python": [node.device for node in nodes if node.op == "PyFunc"],
            "after": {name: array.tolist() for name, array in session.read("net").items()},
        }))
        return tfdist.Report()

tfdist.main(Placed)
"""


def test_variables_go_round_robin_with_their_slots_and_python_runs_on_workers(tmp_path):
    (tmp_path / "placed.py").write_text(PLACEMENT)
    argv = [sys.executable, "placed.py", "--num_ps=2", "--num_workers=1"]
    with Process(argv, tmp_path / "log.txt", cwd=tmp_path, fork=True) as process:
        assert process.wait() == 0, process.output
    found = json.loads(process.output.split("FOUND")[1].splitlines()[0])
    assert found["strategy"].startswith("ParameterServerStrategy")
    assert found["weights"] == [f"/job:ps/replica:0/task:{index % 2}/device:CPU:0" for index in range(5)]
    assert found["slots"] == [found["weights"]] * 2
    assert sorted(found["adam"]) == sorted(found["weights"])
    assert found["python"] == [""]  # Unplaced, so it runs on the worker that the coordinator picks.
    for size, name in enumerate("abcde", start=1):
        assert found["after"][name] == pytest.approx([size - 0.5] * size, abs=1e-4)  # Adam's first step is the rate.
