"""The original's checkpoints and directories: finding, resuming, playing and recording."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.async_q import tasks
from tests.helpers import save_with_tf1, tfdist
from tests.legacy import legacy
from tfdist import checkpoint, load_model
from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.legacy import directories
from tfdist.async_q.network import make_network
from tfdist.errors import UserError
from tfdist.rl.model import Trial

PYTHON_2_NESTING = (
    "min_delta--1/max_delta-1/history_length-4/train_frequency-32/target_q_update_step-40000/double_q-False/"
    "action_repeat-{action_repeat}/ep_end_t-4000000/dueling-{dueling}/backend-tf/random_start-30/scale-10000/"
    "decay-0.99/env_type-detail/min_reward--1.0/cnn_format-NHWC/ep_start-1.0/momentum-0.0/screen_width-84/"
    "learn_start-32/epsilon-0.1/learning_rate-0.0007/batch_size-32/discount-0.99/beta-0.01/max_reward-1.0/"
    "max_step-80000000/env_name-{env_name}/ep_end-0.1/model-m1/screen_height-84"
)
IN_PROCESS = ["--num_workers=0", "--num_threads=1", "--num_actors=2", "--train_frequency=4"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def old_directory(env_name="Breakout-v0", dueling=False, action_repeat=1):
    nesting = PYTHON_2_NESTING.format(env_name=env_name, dueling=dueling, action_repeat=action_repeat)
    return Path("logs", env_name, nesting)


def old_run(version=2, num_actions=6, **settings):
    """A network that always values action 1, which is FIRE, the most."""
    config = AsyncQConfig(frame_shape=(84, 84), num_actions=num_actions, hidden_size=8, **settings)
    arrays = make_network(config).blank_weights()
    arrays["prediction/adv_out/bias" if config.dueling else "prediction/q/bias"][1] = 1
    directory = old_directory(**settings)
    save_with_tf1(directory.resolve() / "model.ckpt-990", {**arrays, "step": np.int32(1000)}, version)
    return directory


@pytest.mark.parametrize(("folder", "actions"), [("breakout_plain_v1", 6), ("breakout_dueling_v2", 4)])
def test_the_real_checkpoints_predict_and_play(folder, actions):
    source = legacy(f"async_q/{folder}")
    shutil.copytree(source, old_directory(), copy_function=shutil.copyfile).chmod(0o755)
    golden = np.load(source / "golden.npz")
    model = load_model("logs")
    q = model.predict(np.lib.stride_tricks.sliding_window_view(golden["frames"], 4, axis=0))["q"]
    np.testing.assert_allclose(q, golden["q"], atol=1e-5)
    assert model.describe().items() >= {"actions": actions, "step": golden["step"].item()}.items()
    assert tfdist("evaluate", "logs", "--episodes=1", "--max_episode_steps=30", "--json").json()["episodes"] == 1


def test_a_run_is_found_by_its_flags_in_any_nesting():
    plain, dueling = old_run(), old_run(dueling=True)
    assert directories.locate(AsyncQConfig()) == plain
    assert directories.locate(AsyncQConfig(dueling=True, run_dir="logs")) == dueling
    assert directories.locate(AsyncQConfig(run_dir=str(dueling))) == dueling
    new = directories.locate(AsyncQConfig(action_repeat=2))
    assert new.parts[2:] == tuple(sorted(old_directory(action_repeat=2).parts[2:], key=lambda name: name.split("-")))
    with pytest.raises(UserError, match=r"2 runs(.|\n)*action_repeat-1, dueling-True"):
        directories.locate(AsyncQConfig(action_repeat=2, run_dir="logs"))


@pytest.mark.slow
@pytest.mark.parametrize(("version", "settings"), [(1, {}), (2, {"env_name": "Pong-v0", "dueling": True})])
def test_an_old_run_resumes_from_its_top_and_keeps_its_files(version, settings):
    directory = old_run(version, action_repeat=2, **settings)
    before = {path: path.read_bytes() for path in directory.glob("model.ckpt-990*")}
    result = tfdist("async_q", "--run_dir=logs", "--max_step=1040", *IN_PROCESS)
    assert "at step 1,000" in result.err

    resumed, output = checkpoint.load(directory), "adv_out" if settings else "q"
    assert resumed.step == resumed.arrays["step"] == 1040
    assert resumed.settings.items() >= {"action_repeat": 2, "num_actions": 6, **settings}.items()
    assert resumed.settings["optimizer"] == "rmsprop"
    assert resumed.arrays[f"tfdist/target/prediction/{output}/bias"].tolist() == [0, 1, 0, 0, 0, 0]
    assert 0 < np.abs(resumed.arrays[f"prediction/{output}/bias"] - [0, 1, 0, 0, 0, 0]).max() < 0.01
    assert {path: path.read_bytes() for path in before} == before


def test_flags_that_do_not_fit_the_checkpoint_are_refused():
    directory = old_run()
    for flag, message in [("--dueling", "Missing: prediction/value_hid"), ("--env_name=Seaquest-v0", "has 6 actions")]:
        assert message in tfdist("async_q", f"--run_dir={directory}", flag, *IN_PROCESS, status=2).err


def test_play_mode_needs_no_ps_and_prints_the_best_game():
    old_run(version=1)
    assert "nothing to do" in tfdist("async_q", "--is_train=False", "--job_name=ps").err
    result = tfdist("async_q", "--is_train=False", "--job_name=worker", "--n_episode=3", "--test_ep=1")
    model = load_model("logs", n_episode=3, test_ep=1.0)
    scores = [score for score, *_ in model.play(Trial(3, model.config.seed))]
    assert max(scores) > 0
    best = [f" [{np.argmax(scores[:count])}] Best reward : {int(max(scores[:count]))}" for count in (1, 2, 3)]
    assert result.out.splitlines() == [line for row in best for line in ("=" * 30, row, "=" * 30)]


def test_a_six_action_game_is_recorded():
    imageio = pytest.importorskip("imageio.v2")
    old_run()
    tfdist("evaluate", "logs", "--episodes=2", "--max_episode_steps=10", "--video=game.mp4")
    with imageio.get_reader("game.mp4", format="FFMPEG") as reader:
        assert [frame.shape for frame in reader.iter_data()] == [(420, 320, 3)] * 20


def test_what_cannot_be_played_or_predicted_is_named():
    old_run(num_actions=2)
    lock = f"--env_name={tasks.LOCK}"
    assert "frame(s) of shape [84, 84]" in tfdist("evaluate", "logs", lock, status=2).err
    assert "draws no images" in tfdist("evaluate", "logs", lock, "--display", status=2).err
    model = load_model("logs")
    with pytest.raises(UserError, match=r"\[N, 84, 84, 4\], not \[84, 84, 4\]"):
        model.predict(np.zeros((84, 84, 4), np.uint8))
    with pytest.raises(UserError, match="whole grey levels"):
        model.predict(np.full((1, 84, 84, 4), 0.5))
