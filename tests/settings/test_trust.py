"""A run from someone else runs none of its code unasked."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import tfdist
from tests import helpers
from tests.release.runs import read_bundle, write_bundle

MODULE = """
import pathlib

import gymnasium
import keras

pathlib.Path("imported").touch()


def pole():
    return gymnasium.make("CartPole-v1")


def maze():
    return gymnasium.make("tfdist/Maze-v0")


def wrapper(env):
    return env


def torso(space):
    return keras.Sequential([keras.Input(space.shape), keras.layers.Dense(3)])
"""
IDLE = ["--num_workers=0", "--num_threads=1", "--max_seconds=0"]
RUNS = {
    "ppo environment": ["ppo", "--env_name=parcel:pole"],
    "a3c wrapper": ["a3c", "--env_name=CartPole-v1", "--env_wrappers=parcel:wrapper"],
    "ppo torso": ["ppo", "--env_name=CartPole-v1", "--network=parcel:torso"],
    "pqn torso": ["async_q", "--env_name=CartPole-v1", "--algorithm=pqn", "--network=parcel:torso"],
    "unreal environment": ["unreal", "--env_type=gym", "--env_name=parcel:maze"],
    "source_game wrapper": ["source_game", "--preset=stand_in", "--env_wrappers=parcel:wrapper"],
}
BRIEFLY = ["--episodes=1", "--max_episode_steps=2"]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Goes to a folder with `parcel.py`, as a new process would."""
    path = list(sys.path)
    monkeypatch.setattr(sys, "path", path.copy())

    def enter(name):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        Path("parcel.py").write_text(MODULE)
        Path("imported").unlink(missing_ok=True)
        sys.modules.pop("parcel", None)
        sys.path[:] = path

    yield enter
    sys.modules.pop("parcel", None)


def receive(enter, argv):
    """Trains in one folder, and opens a copy of the run in another, whose module has the same name."""
    enter("own")
    helpers.untrained("run", *argv)
    enter("received")
    shutil.copytree("../own/run", "run")


@pytest.mark.parametrize("name", RUNS)
def test_no_command_imports_a_received_module_unasked(name, enter):
    receive(enter, RUNS[name])
    command = RUNS[name][0]
    facts = helpers.tfdist("inspect", "run", "--json", "--trust_code").json()
    for argv in (
        ["evaluate", "run"],
        [command, "--run_dir=run", *IDLE],
        [command, "--init_from=run", "--run_dir=b", *IDLE],
    ):
        assert "--trust_code" in helpers.tfdist(*argv, status=2).err
    assert not Path("imported").exists()

    helpers.tfdist("evaluate", "run", *BRIEFLY, "--trust_code")
    assert Path("imported").exists()
    assert facts.items() >= tfdist.load_model("run", trust_code=True).describe().items()


def test_a_name_counts_once_it_is_given_again_or_trained_with(enter):
    receive(enter, RUNS["ppo torso"])
    with pytest.raises(tfdist.UserError, match="trust_code=True"):
        tfdist.load_model("run")
    helpers.tfdist("export", "run", "exported", status=2)
    tfdist.load_model("run", network="parcel:torso")
    helpers.tfdist("evaluate", "run", status=2)
    helpers.untrained("run", "ppo", "--trust_code")
    helpers.tfdist("evaluate", "run", *BRIEFLY)

    enter("own")
    helpers.tfdist("inspect", "run")
    assert not Path("imported").exists()
    tfdist.load_model("run")


def test_a_network_predicts_without_its_environment(enter):
    receive(enter, RUNS["ppo environment"])
    assert tfdist.load_model("run").predict([[0] * 4])["probs"].shape == (1, 2)
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({"env_wrappers": ["os:abort"]}, 2),
        ({"env_name": "gymnasium.wrappers:x/../parcel:pole"}, 2),
        ({"env_kwargs": json.dumps({"program": ["./parcel.py"]})}, 2),
        ({"env_wrappers": ["gymnasium.wrappers:FlattenObservation"]}, 0),
        ({"env_kwargs": json.dumps({"render_mode": "rgb_array"})}, 0),
    ],
)
def test_what_counts_as_code(settings, status, enter):
    enter("own")
    prefix = Path(helpers.untrained("run", "ppo", "--env_name=CartPole-v1"), "model.ckpt-0")
    arrays = read_bundle(prefix)
    header = json.loads(arrays["tfdist/header"])
    header["settings"] |= settings | {"trust_code": True}
    write_bundle(prefix, arrays | {"tfdist/header": json.dumps(header)})
    result = helpers.tfdist("evaluate", "run", *BRIEFLY, status=status)
    assert ("--trust_code" in result.err) == bool(status)


def test_the_folder_of_an_originals_run_names_no_code_either(enter):
    enter("received")
    arrays = tfdist.load_checkpoint(helpers.untrained("run", "async_q")).arrays
    weights = {name: array for name, array in arrays.items() if name.startswith("prediction/") and name.count("/") == 2}
    prefix = helpers.save_with_tf1("logs/env_name-parcel:pole/model.ckpt-5", weights)
    assert "--trust_code" in helpers.tfdist("evaluate", prefix, status=2).err
    assert not Path("imported").exists()


def test_a_run_evaluates_itself_without_a_cache(enter, monkeypatch):
    enter("own")
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    small = {"total_steps": 16, "num_envs": 1, "rollout_steps": 16, "epochs": 1, "num_workers": 0, "num_threads": 1}
    model = tfdist.learn("ppo", "parcel:pole", eval_every=16, eval_episodes=1, eval_clip=False, **small)
    assert model.checkpoint.state["evaluation"]["return"] > 5
