"""Format 1 becomes format 2 as it is read. tests/release checks that its runs then predict the same and resume."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests import helpers
from tests.release import runs
from tfdist import UserError, checkpoint, load_checkpoint, load_model
from tfdist.checkpoint import migrations, writer
from tfdist.checkpoint.format import HEADER_KEY, VERSION_KEY


def upgraded(command, **settings):
    header = {"command": command, "settings": settings, "step": 0, "env_steps": 0, "seconds": 0.0, "state": {}}
    return migrations.upgraded(header, 1)["settings"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ppo_images", {"image_rule": "bytes_only", "pool_frames": False, "start_inside_bounds": False}),
        ("async_q_plain", {"image_rule": "bounded_grid", "scale_integers": False}),
        ("unreal", {"image_rule": "grid_within_255"}),
        ("a3c", {"image_rule": "", "pool_frames": True, "start_inside_bounds": True, "preprocessing": []}),
        ("ppo_torso", {"scale_integers": True, "keras_weight_order": True}),
        ("pqn_torso", {"image_rule": "", "scale_integers": True, "keras_weight_order": True}),
    ],
)
def test_what_a_release_left_implicit_becomes_a_setting(name, expected, tmp_path):
    found = load_checkpoint(runs.unpack(name, tmp_path / "run"))
    assert found.settings.items() >= expected.items()
    assert "old_reading" not in found.settings
    assert ("corrected" in found.settings) == (found.command not in ("ppo", "a3c"))


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_migrated_header_is_one_of_format_2(name, tmp_path):
    old = load_checkpoint(runs.unpack(name, tmp_path / "run"))
    assert runs.read_bundle(old.path)[VERSION_KEY] == 1
    checkpoint.write(old.replace(path=tmp_path / "new"))
    bundle = runs.read_bundle(tmp_path / "new")
    assert bundle[VERSION_KEY] == 2
    assert json.loads(bundle[HEADER_KEY]) == load_checkpoint(tmp_path / "new").header() == old.header()


def test_weights_of_format_1_bring_their_reading_into_a_new_run(tmp_path):
    old = runs.unpack("async_q_vectors", tmp_path / "old")
    new = helpers.untrained(tmp_path / "new", "async_q", f"--init_from={old}")
    assert load_model(new).config.image_rule == "bounded_grid"


def test_stored_parts_give_the_order_of_keys_and_the_steps():
    grey_pair, numbers = (
        [["right"], [2, 40, 40], "uint8", [], [2, 1, False], []],
        [["left"], [3], "float32", [], [], []],
    )
    parts = {"observation_parts": [grey_pair, numbers], "images": True, "image_size": 44}
    settings = upgraded("ppo", old_reading=False, observation_shape=[44, 44, 8], **parts)
    assert settings["observation_keys"] == [["right"], ["left"]]
    assert settings["preprocessing"] == [["RoundPixels"], ["Resize", 44, 44, "area"], ["Stack", 4]]
    with pytest.raises(ValueError, match="not those of format 1"):
        upgraded("ppo", observation_shape=[], **parts)


def test_a_dropped_atari_id_becomes_a_keyword():
    settings = upgraded("async_q", env_name="ALE/Pong-ram-v5", env_kwargs='{"frameskip": 2}')
    assert settings["env_name"] == "ALE/Pong-v5"
    assert json.loads(settings["env_kwargs"]) == {"frameskip": 2, "obs_type": "ram"}


def test_released_runs_are_compared_as_finished(tmp_path):
    for name in ("ppo_discrete", "ppo_lstm", "a3c"):
        runs.unpack(name, tmp_path / name)
    groups = helpers.tfdist("compare", tmp_path, "--json", "--tag=step").json()["groups"]
    assert sorted(Path(run["path"]).name for group in groups for run in group["runs"]) == [
        "a3c",
        "ppo_discrete",
        "ppo_lstm",
    ]
    assert len(groups) == 3 and not any("unfinished" in group["label"] for group in groups)


def test_a_newer_format_is_refused_and_left_alone(tmp_path, monkeypatch):
    run_dir = runs.unpack("ppo_discrete", tmp_path / "run")
    newest = load_checkpoint(run_dir)
    monkeypatch.setattr(writer, "VERSION", 3)
    checkpoint.write(newest)
    files = sorted(run_dir.iterdir())
    message = "is in format 3, and this tfdist reads up to 2: upgrade tfdist"
    with pytest.raises(UserError, match=message):
        load_model(run_dir)
    for argv in (["ppo", f"--run_dir={run_dir}", *runs.IN_PROCESS], ["compare", run_dir]):
        assert message in helpers.tfdist(*argv, status=2).err
    assert message in helpers.tfdist("inspect", run_dir, "--json").json()["damage"]
    assert sorted(run_dir.iterdir()) == files
    assert np.array_equal(runs.read_bundle(newest.path)[VERSION_KEY], 3)
