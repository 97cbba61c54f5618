"""The simulator on cases small enough to work by hand, and properties of random ones."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from tests.dl2.support import TINY, job, rng, tiny
from tfdist.dl2.simulator.baselines import BASELINES
from tfdist.dl2.simulator.settings import WindowSettings
from tfdist.dl2.simulator.simulation import Simulation, shortest_jcts
from tfdist.dl2.simulator.traces import generate_traces
from tfdist.errors import UserError

ENV_ID = "tfdist:tfdist/ClusterScheduling-v0"
# dssm with one worker and one ps task: steps per second, times seconds in a slot, over steps in an epoch.
DSSM_PACE = 1000 / (0.2376 + 1.862 + 0.002143 + 0.05745) * 1200 / 349


def run(name, trace, **values):
    return Simulation(tiny(**values), trace, rng()).run(BASELINES[name], name)


def first_allocation(name, trace, **values):
    simulation = Simulation(tiny(**values), trace, rng())
    simulation.open_slot()
    BASELINES[name](simulation.cluster, simulation.rng)
    return [(workers, ps) for _, _, workers, ps in simulation.allocation()]


def write_speeds(path, rows):
    path.write_text("\n".join(f"('dssm', 'dist_sync', 32, {ps}, {w}, [{speed}], [], [])" for ps, w, speed in rows))
    return str(path)


@pytest.mark.parametrize(("fine", "jct"), [(True, 2.5), (False, 3)])
def test_one_job_by_hand(fine, jct):
    outcome = run("FIFO", [job(1, arrival=2, epochs=2.5 * DSSM_PACE)], max_num_workers=1, fine_grain_jct=fine)
    assert (outcome.jct, outcome.makespan) == pytest.approx((jct, jct + 2))
    assert outcome.slots["reward"] == pytest.approx([0, 0, 0.4, 0.4, 0.2])


def test_placement_speed_by_hand():
    outcome = run("FIFO", [job(1, epochs=1)], max_num_workers=1, real_speed_trace=False)
    assert outcome.jct == pytest.approx((0.567 + 2 * 6.0 / 65.625) * 349 / 1200)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("DRF", [(3, 3), (3, 3)]),
        ("FIFO", [(4, 4), (2, 2)]),
        ("SRTF", [(4, 4), (2, 2)]),
        ("Tetris", [(2, 2), (4, 4)]),  # It prefers the job that also uses the GPUs.
    ],
)
def test_baselines_share_six_bundles(name, expected):
    assert first_allocation(name, [job(1), job(2, "vgg-16")], cluster_num_nodes=3, max_num_workers=4) == expected


def test_optimus_stops_at_the_peak(tmp_path):
    rows = [(ps, w, 20 - abs(ps - 3) - abs(w - 2)) for ps in range(1, 6) for w in range(1, 6)]
    speeds = write_speeds(tmp_path / "speeds.txt", rows)
    assert first_allocation("Optimus", [job(1)], speed_file=speeds, max_num_workers=4) == [(2, 3)]


@pytest.mark.parametrize("seed", range(12))
def test_random_clusters_keep_the_rules(seed):
    draw = rng(seed)
    settings = tiny(
        cluster_num_nodes=int(draw.integers(1, 12)),
        max_num_workers=int(draw.integers(1, 9)),
        max_num_epochs=300,
        ps_worker=seed % 3 > 0,
        real_speed_trace=seed % 4 > 0,
        train_speed_error=0.2 * (seed % 2),
        job_arrival_pattern=("Poisson", "Uniform", "Google_Trace")[seed % 3],
        fix_job_len=False,
    )
    [trace] = generate_traces(settings, seed, 1)
    for name, scheduler in BASELINES.items():

        def checked(cluster, generator, scheduler=scheduler):
            scheduler(cluster, generator)
            jobs = cluster.jobs[cluster.present[: cluster.now["present"]]]
            assert cluster.used.max() <= settings.num_resr_slots
            assert cluster.used[:, 0].sum() == 2 * (jobs["workers"] + jobs["ps"]).sum()
            assert cluster.used[:, 1].sum() == (jobs["workers"] * jobs["worker_gpus"]).sum()
            assert (np.maximum(jobs["workers"], jobs["ps"]) <= settings.max_num_workers).all()

        outcome = Simulation(settings, trace, rng()).run(checked, name)
        assert (outcome.job_jcts >= shortest_jcts(settings, trace) - 1e-9).all()
        assert outcome.slots["reward"].sum() == pytest.approx(len(trace))


@pytest.mark.parametrize(
    ("trace", "values", "message"),
    [
        ([job(7, "vgg-16")], {"num_resr_slots": 3}, r"job 7 \(vgg-16\) can never finish: it needs 4 CPUs"),
        ([job(7, epochs=1e30)], {}, "job 7 .* can never finish within the limit"),
    ],
)
def test_impossible_jobs_are_refused(trace, values, message):
    with pytest.raises(UserError, match=message):
        run("DRF", trace, **values)


def test_a_failed_measurement_stalls_a_job_unless_corrected(tmp_path):
    speeds = write_speeds(tmp_path / "speeds.txt", [(1, 1, 50), (2, 2, 0), (3, 3, 90)])
    with pytest.raises(UserError, match=r"FIFO never finishes job 1 .* 2 workers and 2 ps"):
        run("FIFO", [job(1)], speed_file=speeds, max_num_workers=2, corrected=False)
    corrected = tiny(speed_file=speeds, max_num_workers=2)
    assert corrected.speed_table()[6, 2, 2] == pytest.approx(70)
    with pytest.raises(UserError, match=r"job 1 \(wlm\) has no speed"):
        run("FIFO", [job(1, "wlm")], speed_file=speeds)


@pytest.mark.parametrize(
    ("values", "nodes", "shape", "actions"),
    [
        ({}, 500, (6, 40), 121),
        ({"large_scale": False}, 96, (6, 20), 61),
        ({"testbed": True, "corrected": False}, 6, (6, 20), 61),
        ({"testbed": True}, 6, (6, 4), 13),
        ({"large_scale": False, "cluster_num_nodes": 7, "ps_worker": False, "type_binary": True}, 7, (8, 20), 21),
    ],
)
def test_sizes(values, nodes, shape, actions):
    settings = WindowSettings.complete(**values)
    assert (settings.cluster_num_nodes, settings.state_shape, settings.num_actions) == (nodes, shape, actions)


def test_the_environment_passes_gymnasiums_checks_and_finishes_every_job():
    env = gymnasium.make(ENV_ID, **TINY)
    check_env(env.unwrapped, skip_render_check=True)
    _, info = env.reset(seed=1)
    env.action_space.seed(1)
    total, terminated = 0.0, False
    while not terminated:
        assert np.array_equal(env.unwrapped.action_masks(), info["action_mask"])
        _, reward, terminated, truncated, info = env.step(env.action_space.sample(info["action_mask"]))
        assert not truncated
        total += reward
    assert total == pytest.approx(TINY["tot_num_jobs"])
    assert 0 < info["jct"] < info["makespan"]


@pytest.mark.parametrize(
    ("values", "first_column", "padding"),
    [
        ({}, [7, 0, 1, 6 / 64, 1, 2], 0),
        ({"input_rescale": True, "zero_padding": False}, [7 / 8, 0, 1, 6 / 64, 1 / 2, 1], -1),
        ({"type_binary": True, "inputs_gate": ("PS", "TYPE")}, [2, 0, 1, 1, 1], 0),
        ({"unary_inputs": True, "inputs_gate": ("TYPE", "WORKERS")}, [0, 0, 0, 0, 0, 0, 1, 0, 1, 0], 0),
    ],
)
def test_state_and_mask_after_one_ps_task(tmp_path, values, first_column, padding):
    (tmp_path / "trace.csv").write_text("id,model,arrv_time,num_epochs\n1,dssm,0,1e6\n2,wlm,0,1e6\n")
    env = gymnasium.make(ENV_ID, trace=tmp_path / "trace.csv", max_num_workers=2, max_ts_len=1, **TINY, **values)
    env.reset(seed=0)
    state, reward, *_, info = env.step(1)
    assert state[:, 0].tolist() == first_column
    assert (state[:, 2:] == padding).all()
    assert (reward, info["action_mask"].tolist()) == (0, [1, 0, 0, 1, 1, 1, 0, 0, 0, 0, 0, 0, 1])
    _, reward, terminated, truncated, _ = env.step(12)
    assert reward > 0
    assert (terminated, truncated) == (False, True)


def test_priority_by_resource_moves_a_served_job_back(tmp_path):
    (tmp_path / "trace.csv").write_text("id,model,arrv_time,num_epochs\n1,dssm,0,1e6\n2,wlm,0,1e6\n")
    env = gymnasium.make(ENV_ID, trace=tmp_path / "trace.csv", job_sort_priority="Resource", **TINY)
    assert env.reset(seed=0)[0][0].tolist() == [7, 8, 0, 0]
    assert env.step(2)[0][0].tolist() == [8, 7, 0, 0]
