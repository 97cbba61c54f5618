"""benchmarks/off_policy.py still runs, with its budgets cut."""

import pytest

from tests.test_benchmarks import benchmarks, parse  # noqa: F401 (a fixture)

pytestmark = pytest.mark.slow


@pytest.fixture
def script(benchmarks):  # noqa: F811
    return benchmarks


def test_scores_speed_and_the_replay_are_measured(script):
    script.cut_training()
    script.skip_timing()
    for argv, *_ in script.off_policy.SCORES.values():
        parse(argv)
    script.patch(script.learning, "EPISODES", 1)
    script.patch(script.off_policy, "REPLAY_STEPS", 256)
    script.main("off_policy", "cartpole", "pendulum", "speed", "replay", "--seeds=1")
    results = script.results("off_policy")
    assert results["cartpole"]["median"] >= 8 and results["pendulum"]["median"] < 0
    assert min(results["speed"]["tfdist"]) > 0 and results["replay"]["steps"] == 256


def test_a_killed_learners_successor_gets_its_replay(script):
    script.patch(script.off_policy, "SLOW_STEPS", 1600)
    script.patch(script.off_policy, "SLOW_EPISODES", 1)
    flags = ["--env_name=Pendulum-v1", "--recovery_secs=0.1", "--rollout_steps=2", "--updates_per_step=1e-9"]
    script.main("off_policy", "slow_killed", "--seeds=1", *flags)
    (run,) = script.results("off_policy")["slow_killed"]["runs"]
    restored = next(line for line in run["recovery"] if "restored" in line)
    assert run["steps"] >= 1600 > int(restored.split()[-2].replace(",", "")) >= run["killed_at"] >= 800
