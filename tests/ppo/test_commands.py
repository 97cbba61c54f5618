"""`tfdist ppo` and the tools that read its runs, as a user runs them."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import ROOT, Process, events, metrics, tfdist
from tests.ppo.toys import toy
from tfdist import load_checkpoint, load_model
from tfdist.envs.factory import find_spec
from tfdist.errors import UserError
from tfdist.ppo.config import PPOConfig
from tfdist.settings import arguments

ALONE = ["--num_workers=0", "--num_threads=1"]
AIM = [f"--env_name={toy('Aim')}", "--num_envs=3", "--rollout_steps=100", "--learning_rate=3e-3", "--total_steps=6000"]
TARGETS = [[999.92], [1000], [1000.08]]


def train(run_dir, *flags, status=0):
    return tfdist("ppo", *ALONE, f"--run_dir={run_dir}", *flags, status=status)


@pytest.fixture(scope="module")
def aim(tmp_path_factory):
    train(run_dir := tmp_path_factory.mktemp("aim"), *AIM)
    return run_dir


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    train(run_dir := tmp_path_factory.mktemp("cartpole"), "--preset=cartpole", "--total_steps=8000")
    return run_dir


def test_cartpole_is_learned_within_an_exact_budget(cartpole):
    assert metrics(cartpole)[-1]["env_steps"] == 8000
    assert tfdist("evaluate", cartpole, "--json").json()["mean_return"] > 120  # Random actions score 22.


def test_every_iteration_has_its_point_at_its_environment_steps(cartpole):
    rates = events(cartpole).Scalars("train/learning_rate")
    steps = [*range(256, 8000, 256), 8000]
    assert [point.step for point in rates] == [line["step"] for line in metrics(cartpole)] == steps
    assert [point.value for point in rates] == pytest.approx([1e-3 * (1 - step / 8000) for step in [0, *steps[:-1]]])
    lines = [line for line in metrics(cartpole) if "episode/return" in line]
    assert [line["episode/return"] for line in lines] == [line["episode/length"] for line in lines] != []


def test_a_time_limit_does_not_lower_the_learned_value(tmp_path):
    """A reward of 1 for ever is worth 1 / (1 - 0.8) = 5. Were every third step an ending, it would seem worth 1.7."""
    task = [f"--env_name={toy('Clock')}", '--env_kwargs={"blind": true, "max_episode_steps": 3}', "--gamma=0.8"]
    train(tmp_path, *task, "--num_envs=2", "--rollout_steps=32", "--learning_rate=1e-2", "--total_steps=2560")
    assert load_model(tmp_path).predict([[0]])["values"] == pytest.approx([5], abs=0.05)


def test_continuous_actions_are_learned_through_the_stored_moments(aim):
    assert load_model(aim).predict(TARGETS)["actions"].ravel() == pytest.approx([34, 50, 66], abs=3)
    arrays = load_checkpoint(aim).arrays
    assert arrays["observations/mean"] == pytest.approx([1000], abs=0.01)
    assert arrays["observations/variance"] == pytest.approx([0.01 / 3], rel=0.1)


def test_images_are_learned_and_filmed(tmp_path):
    imageio = pytest.importorskip("imageio.v2")
    sizes = ["--image_size=36", "--num_envs=4", "--rollout_steps=8", "--batch_size=32", "--epochs=3"]
    train(run_dir := tmp_path / "run", f"--env_name={toy('Sides')}", *sizes, "--total_steps=320")
    played = tfdist("evaluate", run_dir, "--json", "--episodes=20", f"--video={tmp_path}/play.mp4").json()
    assert played["mean_return"] == 1
    with imageio.get_reader(tmp_path / "play.mp4", format="FFMPEG") as reader:
        assert [frame.mean(axis=(0, 1)).argmax() for frame in reader.iter_data()] == [0] * 20
    with pytest.raises(UserError, match="as uint8"):
        load_model(run_dir).predict(np.zeros((1, 36, 36, 3)))


@pytest.mark.slow
def test_a_cluster_learns_a_module_s_environment_in_uneven_shares(tmp_path):
    with Process.tfdist("ppo", *AIM, "--num_workers=2", f"--run_dir={tmp_path}/run", log=tmp_path / "log") as process:
        assert process.wait() == 0, process.output
    assert metrics(tmp_path / "run")[-1]["episodes"] == 6000
    assert load_model(tmp_path / "run").predict(TARGETS)["actions"].ravel() == pytest.approx([34, 50, 66], abs=3)


def test_a_seed_fixes_the_run(aim, tmp_path):
    train(tmp_path, *AIM)
    np.testing.assert_equal(dict(load_checkpoint(tmp_path).arrays), dict(load_checkpoint(aim).arrays))


def test_the_folder_alone_resumes_with_its_settings_and_moments(aim, tmp_path):
    run_dir = shutil.copytree(aim, tmp_path / "run")
    assert "Resuming" in train(run_dir, "--total_steps=6300").err
    before, after = load_checkpoint(aim), load_checkpoint(run_dir)
    assert (after.step, after.state["episodes"], after.settings["learning_rate"]) == (6300, 6300, 3e-3)
    assert after.arrays["returns/mean"] == pytest.approx(before.arrays["returns/mean"], rel=0.05)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--env_name=CartPole-v1", "continuous actions [1] from 0 to 100; CartPole-v1 has vectors [4] and discrete"),
        ("--hidden_sizes=64", "--hidden_sizes cannot be"),
        ("--normalize_observations=False", "--normalize_observations cannot be False"),
    ],
)
def test_weights_are_never_used_for_something_else(aim, flag, message):
    assert message in train(aim, flag, status=2).err
    assert message in tfdist("evaluate", aim, flag, status=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "name an environment"),
        (["--env_name=CartPol-v1"], "Did you mean CartPole-v1?"),
        (["--env_name=CartPole-v1", "--env_kwargs={g: 1}"], "must be a JSON object"),
        (["--env_name=CartPole-v1", "--env_kwargs=[1]"], "must be a JSON object"),
    ],
)
def test_a_mistake_leaves_no_folder(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    assert message in tfdist("ppo", *flags, status=2).err
    assert list(tmp_path.iterdir()) == []


def test_each_environment_has_its_own_default_folder():
    assert PPOConfig(env_name="my.envs:lab/Arm-v0").default_places("ppo").checkpoints == "runs/ppo/my_envs_lab_Arm-v0"


@pytest.mark.parametrize("preset", sorted(path.stem for path in (ROOT / "flags/ppo").iterdir()))
def test_a_preset_names_its_environment(preset):
    if preset == "minigrid":
        pytest.importorskip("minigrid", reason="the minigrid extra is not installed")
    name = find_spec(arguments.parse(PPOConfig, [f"--preset={preset}"], "ppo").settings.env_name).name.lower()
    others = {"atari": "pongnoframeskip", "mujoco": "hopper", "minigrid": "minigrid-doorkey-5x5"}
    others["simple_spread"] = "parallel_env"  # PettingZoo's games are named by their factory.
    assert name == others.get(preset, preset.split("_")[0])


def test_evaluate_samples_only_when_asked(aim):
    greedy, again, sampled = (
        tfdist("evaluate", aim, "--json", "--episodes=200", *flags).json() for flags in ([], [], ["--nogreedy"])
    )
    assert greedy == again
    assert sampled["mean_return"] < greedy["mean_return"] - 1


def test_evaluate_cuts_off_and_records(cartpole, aim, tmp_path):
    imageio = pytest.importorskip("imageio.v2")
    pytest.importorskip("pygame")
    video = f"--video={tmp_path}/play.mp4"
    assert tfdist("evaluate", cartpole, "--episodes=2", "--max_episode_steps=5", "--json", video).json() == {
        "env_name": "CartPole-v1",
        "episodes": 2,
        "mean_return": 5,
        "std_return": 0,
        "min_return": 5,
        "max_return": 5,
        "mean_length": 5,
        "cut_off": 2,
    }
    assert "has no rgb_array render mode" in tfdist("evaluate", aim, video, status=2).err
    with imageio.get_reader(tmp_path / "play.mp4", format="FFMPEG") as reader:
        assert [frame.shape for frame in reader.iter_data()] == [(400, 600, 3)] * 10


def test_inspect(cartpole):
    facts = json.loads(tfdist("inspect", cartpole, "--json").out)
    tower = 4 * 64 + 64 + 64 * 64 + 64
    assert facts["parameters"] == 2 * tower + 65 * 2 + 65
    assert (facts["system"], facts["env_name"], facts["step"]) == ("ppo", "CartPole-v1", 8000)
    assert (facts["observations"], facts["actions"]) == ("vectors [4]", "discrete actions from 0 to 1")


@pytest.mark.parametrize(
    ("run", "obs", "outputs"),
    [("aim", TARGETS, {"actions", "mean", "std", "values"}), ("cartpole", np.eye(4), {"actions", "probs", "values"})],
)
def test_an_export_takes_raw_observations(request, tmp_path, run, obs, outputs):
    run_dir = request.getfixturevalue(run)
    tfdist("export", run_dir, tmp_path / "policy")
    served = tf.saved_model.load(str(tmp_path / "policy")).signatures["serving_default"](tf.constant(obs, tf.float32))
    expected = load_model(run_dir).predict(obs)
    assert set(served) == set(expected) == outputs
    for name, value in served.items():
        assert value.numpy() == pytest.approx(expected[name], rel=1e-3)
    with pytest.raises(UserError, match="needs obs of shape"):
        load_model(run_dir).predict(obs[0])
