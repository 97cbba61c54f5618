"""The two short algorithms of docs/examples learn."""

import runpy

import pytest

import tfdist
from tests import helpers

SOLO = {"num_workers": 0, "num_threads": 1}


def run(name, most_lines, tmp_path, monkeypatch, **settings):
    script = helpers.ROOT / "docs" / "examples" / name
    assert len(script.read_text().splitlines()) <= most_lines
    monkeypatch.chdir(tmp_path)
    learn = tfdist.learn
    monkeypatch.setitem(vars(tfdist), "learn", lambda *arguments, **own: learn(*arguments, **own | settings))
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "least"),
    [(SOLO, 100), ({"num_workers": 2, "total_steps": 4096}, 50)],
    ids=["one process", "briefly on a cluster"],
)
def test_ppo_learns_with_a_loss_of_the_users_and_loads_as_any_other(settings, least, tmp_path, monkeypatch):
    run("ppo_huber.py", 24, tmp_path, monkeypatch, **settings)
    tags = helpers.metrics("runs/huber")[-1]
    assert {"loss/huber", "policy/approx_kl"} <= tags.keys() and "loss/value" not in tags
    assert tfdist.load_model("runs/huber").system == "ppo"
    assert helpers.tfdist("evaluate", "runs/huber", "--json").json()["mean_return"] > least  # Chance has 22.


@pytest.mark.slow
def test_q_learning_from_a_replay_learns_and_is_evaluated(tmp_path, monkeypatch):
    run("q_replay.py", 49, tmp_path, monkeypatch, hooks=[tfdist.StopAtStepHook(12_000)], **SOLO)
    assert max(point.value for point in helpers.events("runs/q_replay").Scalars("eval/return")) > 100
    last = helpers.metrics("runs/q_replay")[-1]
    assert last["recent_return"] > 40 and "train/gradient_norm" in last
