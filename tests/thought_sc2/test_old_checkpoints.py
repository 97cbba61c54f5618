"""Thought-SC2's checkpoints: the shipped ones, and ones that TF1's Saver writes here."""

import numpy as np
import pytest

import tfdist
from tests import helpers
from tests.legacy import legacy
from tfdist.rl.model import Trial

C, V = "MiniPolicyNN/policy/policy_net/controller", "MiniPolicyNN/policy/value_net"

# Win % at levels 1, 7 and 9, over 400 games each on the original's simulator.
WINS = {
    "more/20190121-210229_mini": (100.0, 88.8, 62.7),
    "20190121-212908_mini": (99.5, 97.8, 81.5),
    "20200820-210156_mini": (97.0, 58.5, 27.3),
    "more/20200820-213919_mini": (96.8, 57.8, 26.5),
    "20200830-204713_mini": (97.5, 87.5, 67.8),
    "20200831-113739_mini": (100.0, 96.5, 85.5),
    "20190122-215114_source": (9.2, 4.8, 6.0),
    "20200914-231257_source": (92.0, 57.0, 29.5),
}


@pytest.mark.parametrize("name", WINS)
def test_a_shipped_checkpoint_computes_and_plays_as_it_did(name):
    folder = legacy(f"thought_game/{name}")
    model = tfdist.load_model(folder / "mini")
    assert model.system == "thought_sc2"
    if not name.startswith("more/"):
        golden = np.load(folder / "golden.npz")
        for key, value in model.predict(golden["obs"]).items():
            np.testing.assert_allclose(value, golden[key], atol=1e-5)
    for level, percent in zip((1, 7, 9), WINS[name], strict=True):
        rate = model.evaluate(Trial(episodes=1000, difficulty=level))["win_rate"]
        pooled = (1000 * rate + 4 * percent) / 1400
        assert abs(rate - percent / 100) <= 3.5 * np.sqrt(pooled * (1 - pooled) * (1 / 400 + 1 / 1000))


def test_a_folder_means_what_its_state_file_names():
    folder = legacy("thought_game/20200914-231257_source")
    golden = np.load(folder / "golden.npz")
    np.testing.assert_allclose(
        tfdist.load_model(folder).predict(golden["obs"])["probs"], golden["probs_latest"], atol=1e-5
    )
    assert (
        helpers.tfdist("evaluate", legacy("thought_game/more/20200915-153408_source"), "--json").json()["episodes"]
        == 1000
    )


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("20200914-231257_source", []),
        ("20200830-204713_mini", ["--use_bn", "--use_sep_net"]),
        ("20200820-210156_mini", ["--preset=add_bn", "--nouse_bn"]),
    ],
)
def test_the_originals_saver_restores_every_variable_it_knows(tmp_path, name, flags):
    theirs = tfdist.load_checkpoint(legacy(f"thought_game/{name}/mini")).arrays
    helpers.tfdist(
        "thought_game", *flags, "--train_iters=0", "--num_workers=0", "--num_threads=1", f"--run_dir={tmp_path}"
    )
    restored = helpers.restore_with_tf1(tmp_path / "model.ckpt-0", theirs)
    assert restored["MiniPolicyNN/PPO/beta1_power"] == np.float32(0.9)


@pytest.fixture
def checkpoint_2019(tmp_path):
    """A network that passes input 1 along: the logit of action 3 is twice it, and the value is minus it."""
    shapes = {"DenseLayer1": (20, 64), "DenseLayer2": (64, 64)}
    layers = {f"{scope}/{name}": shape for scope in (C, V) for name, shape in shapes.items()}
    layers |= {f"{C}/tech_output": (64, 10), f"{V}/DenseLayer4": (64, 1)}
    arrays = {f"{name}/weights": np.eye(*shape, dtype=np.float32) for name, shape in layers.items()}
    arrays |= {f"{name}/bias": np.zeros(shape[1], np.float32) for name, shape in layers.items()}
    arrays[f"{C}/tech_output/weights"] = np.outer(np.eye(64)[1], 2 * np.eye(10)[3]).astype(np.float32)
    arrays[f"{V}/DenseLayer4/weights"] = -np.eye(64, dtype=np.float32)[:, 1:2]
    return helpers.save_with_tf1(tmp_path / "old" / "mini", arrays)


def test_a_2019_checkpoint_loads_with_no_flags(checkpoint_2019):
    outputs = tfdist.load_model(checkpoint_2019).predict(np.eye(20)[1:2] * np.log(3))
    np.testing.assert_allclose(outputs["probs"][0], [1 / 18] * 3 + [1 / 2] + [1 / 18] * 6, rtol=1e-5)
    np.testing.assert_allclose(outputs["values"], [-np.log(3)], rtol=1e-6)
    facts = helpers.tfdist("inspect", checkpoint_2019, "--json").json()
    assert (facts["system"], facts["family"], facts["use_sep_net"], facts["use_bn"]) == (
        "thought_sc2",
        "2019",
        True,
        False,
    )
    with pytest.raises(tfdist.UserError, match=r"obs of shape \['N', 20\], and got \[20\]"):
        tfdist.load_model(checkpoint_2019).predict(np.zeros(20))


def test_training_starts_from_it_or_says_why_not(checkpoint_2019, tmp_path):
    flags = ["thought_game", "--train_iters=0", "--num_workers=0", "--num_threads=1", f"--run_dir={tmp_path}/run"]
    restore = f"--restore_model_path={checkpoint_2019.parent}/"
    assert "built with --use_sep_net=True" in helpers.tfdist(*flags, restore, "--use_sep_net=False", status=2).err
    assert "no checkpoint at" in helpers.tfdist(*flags, "--restore_model_path=nowhere/", status=2).err
    assert "needs --restore_model_path" in helpers.tfdist(*flags, "--restore_model", status=2).err
    assert "could overwrite it" in helpers.tfdist(*flags, f"--run_dir={checkpoint_2019.parent}", status=2).err
    assert "The optimiser starts afresh" in helpers.tfdist(*flags, restore, "--scale_inputs").err
    obs = np.random.default_rng(0).uniform(size=(4, 20))
    old, new = (tfdist.load_model(path).predict(obs) for path in (checkpoint_2019, tmp_path / "run"))
    np.testing.assert_array_equal(old["probs"], new["probs"])
