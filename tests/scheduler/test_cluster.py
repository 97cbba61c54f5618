"""The general cluster's rules, schedulers and metrics: by hand, and against plain restatements."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scheduler.support import pool, workload
from tfdist.errors import UserError
from tfdist.jobs.simulation import allocate
from tfdist.scheduler.config import ELASTIC, RIGID
from tfdist.scheduler.simulator import heuristics
from tfdist.scheduler.simulator.cluster import active_jobs, new_cluster, over, rate_table, step, step_to_event
from tfdist.scheduler.simulator.custom import CustomScheduler
from tfdist.scheduler.simulator.simulation import jcts_alone, simulate, summarise, too_slow_by_rounds

ENV_ID = "tfdist:tfdist/GpuCluster-v0"


def ends(name, gpus, *jobs, **values):
    return simulate(pool(gpus, **values), workload(*jobs), name).jobs["end_time"].tolist()


def test_the_figures_of_a_preemption():
    # The first runs 60-120, resumes at 180 with 170 s left, and pays a second restart.
    outcome = simulate(pool(2), workload((10, 2, 200), (100, 1, 20)), "srtf")
    jobs = {name: list(column) for name, column in outcome.jobs.items()}
    assert (jobs["end_time"], jobs["queueing_delay"], jobs["restarts"]) == ([380, 170], [50, 20], [1, 0])
    crowd = (370 + 70) / 370
    rhos = [370 / (30 + 200 * crowd), 70 / (30 + 20)]
    assert summarise([outcome]) == pytest.approx(
        {
            "mean_jct": 220,
            "p99_jct": 367,
            "mean_queueing_delay": 35,
            "makespan": 370,
            "restarts_per_job": 0.5,
            "gpu_hours": (2 * 260 + 50) / 3600,
            "mean_slowdown": (370 / 200 + 70 / 20) / 2,
            "mean_rho": np.mean(rhos),
            "max_rho": max(rhos),
        }
    )
    assert outcome.bin_edges.tolist() == [60, 120, 180, 240, 300, 360, 420]
    assert outcome.waiting.tolist() == [0, 1, 0, 0, 0, 0]
    assert outcome.utilisation["GPUs"].tolist() == [1, 0.5, 1, 1, 1, 1]


def test_fifo_stops_at_a_job_that_does_not_fit_and_tiresias_skips_it():
    jobs = (0, 1, 90), (0, 2, 30), (0, 1, 30)
    assert ends("fifo", 2, *jobs) == [120, 180, 240]
    assert ends("tiresias", 2, *jobs) == [120, 180, 60]


def test_tiresias_demotes_a_job_after_16_gpu_hours():
    assert ends("tiresias", 16, (0, 16, 7200), (0, 16, 30)) == [7320, 3660]


def test_a_restart_may_outlast_a_round():
    assert ends("drf", 1, (0, 1, 10), restart_seconds=150) == [160]


@pytest.mark.parametrize(
    ("name", "models", "counts"),
    [
        ("drf", ["linear", "linear", "even"], [2, 1, 2]),
        ("drf", ["dip"], [4]),
        ("optimus", ["dip"], [1]),
        ("optimus", ["even"], [4]),
        ("elastic_known", ["dip"], [4]),
        *((name, [""], [2]) for name in ELASTIC),
    ],
)
def test_first_allocations(name, models, counts):
    cluster = new_cluster(pool(5), workload(*((0, 1 if model == "dip" else 2, 9000, model) for model in models)))
    assert heuristics.SCHEDULERS[name](cluster).tolist() == counts


@given(
    st.lists(st.lists(st.sampled_from([-np.inf, 0, 1, 2, 3, 6]), min_size=4, max_size=4), min_size=1), st.integers(0, 9)
)
def test_the_allocator_always_makes_the_best_move(rows, capacity):
    values, counts = np.array([[0.0, *row] for row in rows]), [0] * len(rows)
    while moves := [
        (-(values[job, target] - values[job, count]) / (target - count), job, target)
        for job, count in enumerate(counts)
        for target in range(count + 1, 5)
        if target - count <= capacity - sum(counts) and values[job, target] > values[job, count]
    ]:
        _, job, counts[job] = min(moves)
    assert allocate(values, capacity).tolist() == counts


class PlainRigid:
    """The rigid schedulers as the manual states them, looking at every job in every round."""

    def __init__(self, name):
        self.name, self.joined = name, {}

    def __call__(self, jobs, cluster):
        self.joined |= {job.id: cluster.time for job in jobs if job.service >= 57_600 and job.id not in self.joined}
        keys = {
            "fifo": lambda job: 0,
            "srtf": lambda job: job.left / job.rates[job.requested],
            "tiresias": lambda job: self.joined.get(job.id, -1),
        }
        counts = {}
        for job in sorted(jobs, key=keys[self.name]):
            if job.requested <= cluster.gpus - sum(counts.values()):
                counts[job.id] = job.requested
            elif self.name == "fifo":
                break
        return counts


JOBS = st.lists(
    st.tuples(
        st.integers(0, 40_000),
        st.sampled_from([2, 4]) | st.just(2),
        st.sampled_from([1, 900, 5000, 30_000]) | st.floats(1, 40_000),
        st.sampled_from(["", "linear", "even"]),
    )
    | st.tuples(st.integers(0, 40_000), st.integers(1, 5), st.integers(1, 30_000)),
    min_size=1,
    max_size=12,
).map(lambda jobs: workload(*sorted(jobs, key=lambda job: job[0])))
POOLS = st.builds(pool, st.integers(5, 9), round_seconds=st.just(1800), restart_seconds=st.sampled_from([0, 300, 2000]))


@pytest.mark.parametrize("name", RIGID)
@settings(max_examples=30)
@given(POOLS, JOBS)
def test_the_fast_rigid_schedulers_are_the_plain_ones(name, cluster, jobs):
    fast = simulate(cluster, jobs, name)
    plain = simulate(cluster, jobs, name, CustomScheduler(name, PlainRigid(name), jobs))
    for column in fast.jobs:
        np.testing.assert_array_equal(fast.jobs[column], plain.jobs[column])
    np.testing.assert_array_equal([fast.waiting, fast.utilisation["GPUs"]], [plain.waiting, plain.utilisation["GPUs"]])


@pytest.mark.parametrize("name", RIGID)
def test_a_rigid_run_goes_on_after_returning_to_python(name):
    jobs = workload(*((100 * number, 1 + number % 4, 40_000 - 900 * number) for number in range(30)))
    cluster, calls = new_cluster(pool(6), jobs), 0
    sizes, size_of = np.unique(jobs.gpus, return_inverse=True)
    priorities = np.zeros(len(jobs))
    while not over(cluster):
        heuristics._run(cluster, RIGID.index(name), sizes, size_of, priorities, 500)
        calls += 1
    assert calls > 5
    np.testing.assert_array_equal(cluster.jobs["end_time"], simulate(pool(6), jobs, name).jobs["end_time"])


@pytest.mark.parametrize("name", ELASTIC)
@settings(max_examples=20)
@given(POOLS, JOBS)
def test_elastic_schedulers_keep_the_rules(name, values, jobs):
    cluster = new_cluster(values, jobs)
    while not over(cluster):
        counts = heuristics.SCHEDULERS[name](cluster)
        assert 0 < counts.sum() <= values.capacity
        assert ((counts == 0) | (rate_table(cluster)[np.arange(len(counts)), counts] > 0)).all()
        step(cluster, counts)
    assert (cluster.jobs["end_time"] - jobs.submit_times >= jcts_alone(cluster) - 1e-6).all()


def test_counts_are_held_until_a_job_arrives_or_ends():
    cluster = new_cluster(pool(1), workload((0, 1, 500), (290, 1, 10)))
    step_to_event(cluster, np.array([1]))
    assert (cluster.now["round"], active_jobs(cluster).tolist()) == (5, [0, 1])
    step_to_event(cluster, np.array([1, 0]))
    assert (cluster.now["round"], active_jobs(cluster).tolist()) == (9, [1])


def test_the_timeline_of_a_long_run_keeps_its_totals():
    outcome = simulate(pool(2), workload((0, 2, 99_990), (0, 1, 59_970), (900_000, 1, 30)), "fifo")
    seconds = np.diff(outcome.bin_edges)
    assert len(seconds) <= 512
    assert outcome.waiting @ seconds == pytest.approx(100_020)
    assert 2 * outcome.utilisation["GPUs"] @ seconds == pytest.approx(2 * 100_020 + 60_000 + 60)


def test_what_would_take_too_long_is_refused_at_once():
    with pytest.raises(UserError, match=r"needs 1.67e\+10 rounds or more; the limit is"):
        simulate(pool(1), workload((0, 1, 1e12)), "fifo")
    assert "Raise --nodes" in too_slow_by_rounds(pool(1), [workload(*[(0, 1, 6000)] * 3000)])
    assert too_slow_by_rounds(pool(1), [workload(*[(0, 1, 6000)] * 30)]) is None


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_the_environment_passes_gymnasiums_checker():
    check_env(gymnasium.make(ENV_ID, window=4).unwrapped, skip_render_check=True)


def test_an_episode_pays_minus_the_completion_times(tmp_path):
    (tmp_path / "jobs.csv").write_text("submit_time,gpus,duration\n0,2,100\n0,3,20\n")
    env = gymnasium.make(ENV_ID, workload=tmp_path / "jobs.csv", nodes=1, window=3)
    observation, info = env.reset(seed=0)
    assert observation[:, :3].tolist() == [[1, 0.5, 0], [1, 0.75, 0], [0, 0, 0]]
    rewards, terminated = [], False
    while not terminated:
        _, reward, terminated, _, info = env.step(np.array([4, 4, 4]))
        rewards.append(3600 * reward)
    assert rewards == pytest.approx([-120, -120, -70, -50])
    assert info["mean_jct"] == (130 + 230) / 2
