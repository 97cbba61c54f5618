"""What each of DL2's learners reports of its validations, and which task its `best` belongs to."""

import re

import pytest

from tests.dl2.test_defaults import ALONE, CLUSTER
from tests.helpers import events, metrics, tfdist
from tfdist import load_checkpoint

QUICK = [*CLUSTER, "--replay_memory_size=64", "--mini_batch_size=16", "--val_dataset=1", "--exchange_period=3"]
# The flags of a learner, the tag of its validations, and a setting that makes its jobs slower.
LEARNERS = {
    "actor-critic": ([*QUICK, "--training_mode=SL+RL"], "Central Val JCT", ("max_num_epochs", 20000)),
    "bidding": (["--preset=tuned", *QUICK, "--nosynchronous"], "Central Val JCT", ("max_num_epochs", 20000)),
    "general": (["--preset=workload", "--perturbations=2", "--val_share=0.01"], "validation/jct", ("nodes", 8)),
}


@pytest.mark.slow
@pytest.mark.parametrize("learner", LEARNERS)
def test_each_validation_is_reported_once_and_best_follows_the_task(learner, tmp_path):
    flags, tag, (name, harder) = LEARNERS[learner]
    run = ["dl2", *ALONE, f"--run_dir={tmp_path}"]
    out = tfdist(*run, *flags, "--sl_steps=2", "--val_interval=4", "--tot_num_steps=10").out
    out += tfdist(*run, "--tot_num_steps=11").out
    assert load_checkpoint(tmp_path / "best").step <= 11
    out += tfdist(*run, f"--{name}={harder}", "--tot_num_steps=13", "--learning_rate=0").out

    found = re.findall(r"step (\d+): validation JCT ([\d,.]+)", out)
    printed = {int(step): float(jct.replace(",", "")) for step, jct in found}
    assert [int(step) for step, _ in found] == [0, 2, 4, 8, 10, 11, 12, 13]
    lines = metrics(tmp_path)
    assert [line["step"] for line in lines] == sorted({line["step"] for line in lines})
    for key in ("val_jct", tag):
        assert {line["step"]: line[key] for line in lines if key in line} == pytest.approx(printed, rel=1e-3)
    points = events(tmp_path).Scalars(tag)
    assert [point.step for point in points] == list(printed)
    assert [point.value for point in points] == pytest.approx(list(printed.values()), rel=1e-3)

    best = load_checkpoint(tmp_path / "best")
    assert (best.step, best.settings[name]) == (12, harder)
    assert best.state["validation_jct"] == lines[-1]["best_val_jct"] == pytest.approx(printed[12], rel=1e-3)
    assert printed[12] > min(printed.values())


@pytest.mark.slow
def test_a_training_episode_is_reported_where_it_ends_and_a_schedule_as_its_exchange_had_it(tmp_path):
    annealed = ["--fix_entropy_weight=false", "--annealing_temperature=20", "--exchange_period=2", "--val_dataset=0"]
    tfdist("dl2", *ALONE, *QUICK, *annealed, "--tot_num_steps=40", f"--run_dir={tmp_path}")
    ends = [line.split() for line in (tmp_path / "rl_train_jct.txt").read_text().splitlines()]
    expected = {int(step[:-1]): float(jct) for _, step, jct in ends}
    assert 1 < len(expected) < 20
    lines = metrics(tmp_path)
    assert {line["step"]: line["Central JCT"] for line in lines if "Central JCT" in line} == expected
    assert [point.step for point in events(tmp_path).Scalars("Central JCT")] == list(expected)
    # 20 / (1 + exp(step / 20)) is 10 at step 0, and 9.75 at step 1.
    assert lines[0]["Entropy Weight"] == pytest.approx(9.875, abs=1e-3)
