"""docs/examples/self_play.py, on a cluster."""

import json

import pytest

import tfdist
from tests.rl.test_examples import run


class Witness(tfdist.Hook):
    """Keeps each environment's list of opponents."""

    def after_run(self, session, report):
        self.opponents = session.envs.get_attr("opponents")


@pytest.mark.slow
def test_self_play_meets_its_earlier_selves_and_learns_to_beat_chance(tmp_path, monkeypatch):
    witness, learn = Witness(), tfdist.learn
    monkeypatch.setitem(vars(tfdist), "learn", lambda *a, hooks, **k: learn(*a, hooks=[*hooks, witness], **k))
    run("self_play.py", 65, tmp_path, monkeypatch, total_steps=24_000, eval_every=24_000, eval_episodes=200, seed=1)
    folder = tmp_path / "runs" / "noughts"
    assert witness.opponents == ([str(folder / "opponent-0"), str(folder / "opponent-1")],) * 8
    assert tfdist.load_checkpoint(folder / "opponent-0").step == 0
    last = json.loads((folder / "evaluations.jsonl").read_text().splitlines()[-1])
    assert last["eval/return"] > 0.5  # Chance has 0.
