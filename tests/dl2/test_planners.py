"""What `dl2_compare` adds to the original's simulator, and the speeds that it reads."""

import numpy as np
import pytest

from tests.helpers import tfdist
from tfdist.dl2.simulator.baselines import PLANNERS
from tfdist.dl2.simulator.settings import SimulatorSettings
from tfdist.dl2.simulator.simulation import Simulation
from tfdist.dl2.simulator.traces import generate_traces
from tfdist.errors import UserError

HEADER = "id,model,arrv_time,num_epochs\n"


def speeds(ps):
    return "".join(f"('vgg-16', 'sync', 32, {ps}, {workers}, {[10.0] * workers}, [], [])\n" for workers in (1, 2, 4))


@pytest.fixture
def compare(tmp_path):
    def compare(trace, speed_lines, *flags):
        (tmp_path / "trace.csv").write_text(HEADER + trace)
        (tmp_path / "speeds.txt").write_text(speed_lines)
        files = f"--trace={tmp_path}/trace.csv", f"--speed_file={tmp_path}/speeds.txt"
        return tfdist("dl2_compare", *files, *flags, "--json").json()

    return compare


@pytest.mark.parametrize(("ps", "flags"), [(1, []), (0, ["--ps_worker=false"])])
def test_speeds_keep_to_the_measured_range(compare, ps, flags):
    figures = compare("1,vgg-16,0,1000\n", speeds(ps), *flags)
    for name in ("DRF", "Optimus", *PLANNERS):
        assert figures[name]["jct"] == pytest.approx(1000 * 115 / 40 / 1200)
        assert figures[name]["max_rho"] == pytest.approx(1)


def test_speeds_without_ps_tasks_are_interpolated(tmp_path):
    (tmp_path / "speeds.txt").write_text(speeds(0))
    table = SimulatorSettings.complete(speed_file=f"{tmp_path}/speeds.txt", ps_worker=False).speed_table()
    assert table[1].diagonal()[1:6] == pytest.approx([10, 20, 30, 40, 40])
    with pytest.raises(UserError, match="Add --ps_worker=false"):
        SimulatorSettings.complete(speed_file=f"{tmp_path}/speeds.txt").speed_table()


def test_true_srtf_lets_a_short_job_pass(compare):
    # One node runs two workers, which is 24,000 steps a slot: 4 slots for the first job, and 1 for the second.
    trace = f"1,vgg-16,0,{4 * 24_000 / 115 - 1e-6}\n2,vgg-16,1,{24_000 / 115 - 1e-6}\n"
    figures = compare(trace, speeds(0), "--ps_worker=false", "--cluster_num_nodes=1")
    assert (figures["SRTF"]["jct"], figures["TrueSRTF"]["jct"]) == pytest.approx((4, 3))
    assert figures["TrueSRTF"]["p99_jct"] == pytest.approx(4.96)
    # The first job meets 1.2 jobs on average, so its share is one worker and 8 slots. The second's is 2 slots.
    assert (figures["TrueSRTF"]["max_rho"], figures["TrueSRTF"]["mean_rho"]) == pytest.approx(
        (5 / 8, (5 / 8 + 0.5) / 2)
    )


@pytest.mark.parametrize("name", PLANNERS)
@pytest.mark.parametrize("values", [{}, {"num_resr_slots": 6}, {"ps_worker": False}, {"real_speed_trace": False}])
def test_every_planned_task_finds_a_node(name, values):
    settings = SimulatorSettings.complete(large_scale=False, cluster_num_nodes=7, **values)
    simulation = Simulation(settings, generate_traces(settings, 3, 1)[0], np.random.default_rng(0))
    planner, plans = PLANNERS[name](simulation.cluster), []
    plan = planner.plan
    planner.plan = lambda *arguments: plans.append(plan(*arguments)) or plans[-1]
    for _ in range(25):
        simulation.open_slot()
        planner(simulation.cluster, simulation.rng)
        assert [[workers, ps] for *_, workers, ps in simulation.allocation()] == planner.shapes[plans[-1]].tolist()
        simulation.close_slot()
    assert plans[-1].any()


def test_speed_aware_beats_the_originals_heuristics_on_a_loaded_cluster():
    figures = tfdist("dl2_compare", "--preset=small", "--cluster_num_nodes=24", "--val_dataset=1", "--json").json()
    best = figures.pop("SpeedAware")["jct"]
    assert best < 0.85 * min(row["jct"] for row in figures.values())
