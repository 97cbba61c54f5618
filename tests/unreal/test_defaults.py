"""What `tfdist unreal` does where no flag says."""

from pathlib import Path

import pytest

import tfdist
from tests import helpers
from tests.release.probes import resolved
from tests.unreal.fixtures import BEACON, as_the_original_saved, random_weights
from tfdist.unreal.environment import action_repeat, make_environment


def settings(*flags):
    return resolved("unreal", *flags)[1].replace(run_dir="")


def start(*flags):
    with helpers.without_workers():
        return helpers.tfdist("unreal", "--num_workers=0", "--num_threads=1", "--max_seconds=0", *flags)


def test_the_maze_gets_the_settings_that_solve_it_except_where_flags_say_otherwise():
    assert settings() == settings("--preset=maze")
    chosen = settings("--gamma=0.9")
    assert (chosen.discount(0), chosen.discount(10**6), chosen.entropy_beta) == (0.9, 0.9, 0.5)
    assert settings("--env_type=gym", f"--env_name={BEACON}").gamma == 0.99


@pytest.mark.parametrize(
    ("flags", "frames"),
    [
        ("--env_name=ALE/Pong-v5", 4),
        ("--env_name=PongDeterministic-v4", 4),
        ("--env_name=PongNoFrameskip-v4", 4),
        ('--env_name=ALE/Pong-v5 --env_kwargs={"frameskip":1}', 4),
        ("--env_name=ALE/Pong-v5 --atari_protocol --noop_max=0", 4),
        ("--env_name=ALE/Pong-v5 --action_repeat=2", 8),
        ("--env_name=PongDeterministic-v4 --preset=original", 16),
    ],
)
def test_the_frames_of_an_atari_action(flags, frames):
    with make_environment(settings("--env_type=gym", *flags.split())) as env:
        env.reset(seed=0)
        before = env.unwrapped.ale.getEpisodeFrameNumber()
        env.step(0)
        assert env.unwrapped.ale.getEpisodeFrameNumber() - before == frames


@pytest.mark.parametrize(("name", "repeat"), [(BEACON, 1), ("Pong-v0", 4)])
def test_only_the_originals_kinds_of_game_repeat_actions(name, repeat):
    assert action_repeat(settings("--env_type=gym", f"--env_name={name}")) == repeat


def test_each_environment_has_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start()
    assert "fresh weights" in start("--env_type=gym", "--env_name=Breakout-v0").err
    assert "Resuming" in start().err
    assert {path.parent.name for path in Path("runs/unreal").glob("*/events.out*")} == {"maze", "Breakout-v0"}
    assert "runs/unreal/maze" in helpers.tfdist("visualize", "--output=filters.png").out


def test_weights_that_leave_the_maze_leave_its_settings(tmp_path):
    start(f"--run_dir={tmp_path}")
    config = tfdist.load_model(tmp_path, env_name="ALE/Breakout-v5").config
    assert (config.gamma, config.final_gamma, config.max_time_step) == (0.99, None, 10**8)
    assert action_repeat(settings(f"--init_from={tmp_path}", "--env_type=gym", "--env_name=ALE/Breakout-v5")) == 1


def test_an_originals_run_plays_as_it_did_and_trains_on_repaired(tmp_path):
    helpers.save_with_tf1(tmp_path / "checkpoint-5000000", as_the_original_saved(random_weights()))
    assert not tfdist.load_model(tmp_path).config.corrected
    config = settings(f"--init_from={tmp_path}")
    assert (config.corrected, config.max_time_step) == (True, 10**8)
