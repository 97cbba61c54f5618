"""`tfdist compare`."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.helpers import metrics, tfdist
from tfdist import checkpoint
from tfdist.ppo.config import GymConfig
from tfdist.tools import comparing


def write_run(path, score, command="ppo", evaluation=None, **settings):
    """Its return is 0 for nine tenths of 1,000 steps, and then `score` on average."""
    path.mkdir(parents=True)
    stored = GymConfig(run_dir=str(path)).as_dict() | settings
    checkpoint.write(checkpoint.Checkpoint(path / "model.ckpt-1000", {"w": np.zeros(1)}, command, stored))
    returns = [0] * 8 + [score - 1, score + 1]
    lines = [{"step": i, "env_steps": 100 * i + 100, "episode/return": value} for i, value in enumerate(returns)]
    (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 10, "env')
    if evaluation is not None:
        line = {"step": 9, "env_steps": 1000, "eval/return": evaluation}
        (path / "evaluations.jsonl").write_text(json.dumps(line) + "\n")


def test_seeds_form_groups_with_their_statistics(tmp_path):
    for seed, score in enumerate([1, 2, 3, 100]):
        write_run(tmp_path / "a" / str(seed), score, seed=seed, max_seconds=seed, eval_every=seed, evaluation=-score)
    write_run(tmp_path / "deep" / "er" / "b", 50, gamma=0.5, hidden_sizes=[8, 8])
    write_run(tmp_path / "mine", 7, command="reinforce")
    (tmp_path / "a" / "circle").symlink_to(tmp_path)

    result = tfdist("compare", tmp_path, tmp_path / "a", "--json", f"--plot={tmp_path}/runs.png").json()
    assert result["tag"] == "episode/return"
    alone, seeds, mine = result["groups"]
    assert alone["label"] == "ppo --gamma=0.5 --hidden_sizes=8,8"
    assert (alone["mean"], alone["iqm"], alone["mean_interval"]) == (50, 50, None)
    assert [(run["seed"], run["score"]) for run in seeds["runs"]] == [(0, 1), (1, 2), (2, 3), (3, 100)]
    assert (seeds["mean"], seeds["iqm"]) == (26.5, 2.5)
    # Three or four of a resample's four are the best run with probability 0.051, and all four with 0.004.
    assert seeds["mean_interval"] == [1.5, 75.5]
    assert (mine["label"], mine["mean"]) == ("reinforce", 7)
    assert len(Image.open(tmp_path / "runs.png").getcolors(10**6)) > 100

    (tmp_path / "a" / "circle").unlink()
    header, row = tfdist("compare", tmp_path / "a").out.splitlines()
    assert header.startswith("eval/return") and row.split()[:4] == ["ppo", "4", "1,000", "-26.5"]
    assert "leaving out" in tfdist("compare", tmp_path, "--tag=eval/return").err


def test_real_runs_and_what_is_no_run(tmp_path):
    flags = ["--env_name=CartPole-v1", "--total_steps=64", "--num_envs=1", "--rollout_steps=64", "--epochs=1"]
    tfdist("ppo", *flags, "--hidden_sizes=4", "--num_workers=0", "--num_threads=1", f"--run_dir={tmp_path}/run")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    result = tfdist("compare", tmp_path, "--json")
    (group,) = result.json()["groups"]
    assert group["mean"] == metrics(tmp_path / "run")[-1]["episode/return"]
    assert "share a seed" in result.err

    (tmp_path / "empty").mkdir()
    assert "there is no run at or below" in tfdist("compare", tmp_path / "empty", status=2).err
    assert "is not a folder" in tfdist("compare", tmp_path / "absent", status=2).err
    assert "RUN_DIR... is missing" in tfdist("compare", status=2).err
    assert "Did you mean episode/length?" in tfdist("compare", tmp_path, "--tag=episode/lenght", status=2).err
    assert "image format" in tfdist("compare", tmp_path, "--plot=runs.txt", status=2).err


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=12))
def test_the_interquartile_mean_is_scipys(values):
    stats = pytest.importorskip("scipy.stats")
    assert comparing.interquartile_mean(np.array(values)) == pytest.approx(stats.trim_mean(values, 0.25), abs=1e-6)
