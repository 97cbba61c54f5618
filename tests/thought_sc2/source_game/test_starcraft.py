"""The StarCraft II adapter, through the real pysc2 and as far as a program that speaks the game's protocol."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest

from tests.helpers import ROOT, metrics, tfdist, wait_until
from tests.legacy import legacy
from tests.thought_sc2.source_game import fake_starcraft
from tfdist.envs.starcraft import spaces
from tfdist.envs.starcraft.env import StarCraftEnv
from tfdist.errors import UserError

needs_pysc2 = pytest.mark.skipif(not importlib.util.find_spec("pysc2"), reason='needs pip install ".[sc2]"')
IN_PROCESS = ("source_game", "--num_workers=0", "--num_threads=1")


@pytest.fixture
def installation(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("SC2PATH", str(tmp_path / "sc2"))
    return fake_starcraft.install(tmp_path / "sc2")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@needs_pysc2
def test_observation_macros_and_cadence():
    cases = Path(__file__).with_name("agent_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@needs_pysc2
def test_training_through_pysc2(installation, tmp_path):
    flags = ["--difficulty=A", "--bot_race=Z", "--save_replay", "--num_for_update=2", "--thread_num=1", "--max_iters=1"]
    result = tfdist(*IN_PROCESS, f"--run_dir={tmp_path / 'run'}", *flags)
    assert "game 2 of 2 at level 10: win" in result.err
    assert metrics(tmp_path / "run")[0]["mean_win_rate_dis"] == 1

    ((pid, requests),) = fake_starcraft.launched(installation).items()
    first, _ = (request["create_game"] for request in requests if "create_game" in request)
    bot = first["player_setup"][1]
    assert (first["random_seed"], bot["race"], bot["difficulty"]) == (5, "Zerg", "CheatInsane")
    join = next(request["join_game"] for request in requests if "join_game" in request)
    square = {"x": 64, "y": 64}
    layers = {"width": 24, "resolution": square, "minimap_resolution": square}
    assert (join["race"], join["options"]) == ("Protoss", {"raw": True, "score": True, "feature_layer": layers})
    assert next((installation / "Replays/multi-agent").glob("Simple64_*.SC2Replay")).read_bytes() == b"a replay"
    assert not is_running(pid)


@needs_pysc2
def test_the_time_limit_is_a_draw_and_a_dead_child_takes_its_game_along(installation):
    with gymnasium.make("tfdist/StarCraft-v0", max_agent_steps=80) as env:
        observation, _ = env.reset(seed=0)
        assert observation in env.observation_space
        assert (observation["obs"][3], observation["obs_add"][1]) == (16, 16)
        assert env.step(0)[1:4] == (0, False, False)
        assert env.step(0)[1:4] == (0, False, True)
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step(0)
        (pid,) = fake_starcraft.launched(installation)
        child = psutil.Process(pid).parent()
        assert child.ppid() == os.getpid()
        psutil.Process(pid).suspend()  # So that it cannot leave by itself.
        child.kill()
        with pytest.raises(RuntimeError, match="its process has ended"):
            env.reset()
    wait_until(lambda: not is_running(pid))


@needs_pysc2
def test_a_missing_map_is_named(installation):
    with pytest.raises(UserError, match=r"Map Melee/Flat32\.SC2Map not found"):
        StarCraftEnv(map="Flat32")
    assert not any(map(is_running, fake_starcraft.launched(installation)))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere pysc2 looks for the game")
def test_without_the_game_the_command_says_all_that_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("SC2PATH", str(tmp_path / "nowhere"))
    monkeypatch.setitem(sys.modules, "pysc2", None)
    error = tfdist(*IN_PROCESS, f"--run_dir={tmp_path / 'run'}", status=2).err
    for part in ('pip install ".[sc2]"', str(tmp_path / "nowhere"), "--env_name=tfdist/StarCraftStandIn-v0"):
        assert part in error
    assert not list((tmp_path / "run").glob("*.index"))


def test_the_image_averages_heights_and_keeps_odd_rows_and_even_columns():
    height, visibility, player = np.zeros((3, 64, 64), np.uint8)
    height[:2, :2] = [[255, 255], [0, 0]]
    visibility[:2, :2] = [[1, 1], [3, 1]]
    player[:2, :2] = [[4, 4], [1, 4]]
    image = spaces.minimap_image(height, visibility, player)
    assert image[0, 0].tolist() == [0.5, 0, 0, 0, 1, 0, 1, 0, 0, 0]
    assert image[1, 1].tolist() == [0, 1, 0, 0, 0, 1, 0, 0, 0, 0]


def test_the_image_equals_the_originals():
    golden = np.load(legacy("thought_game/made_image/golden.npz"))
    image = spaces.minimap_image(*golden["minimap_layers"].swapaxes(0, 1))
    np.testing.assert_array_equal(image, golden["obs_map"], strict=True)
