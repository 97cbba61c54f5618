"""The original's other networks and scripts: trained sums, other races, and the generation of 2019."""

import gymnasium
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import metrics, restore_with_tf1, save_with_tf1, tfdist
from tests.thought_sc2.source_game.test_trainer import start
from tfdist import UserError, load_checkpoint, load_model
from tfdist.thought_sc2.network import CONTROLLER, VALUE_NET, initial_weights, old_name
from tfdist.thought_sc2.source_game.config import SourceGameConfig

ALONE = ["--num_workers=0", "--num_threads=1"]
SHARE, GATE = f"{CONTROLLER}/AdaptiveWeight", f"{CONTROLLER}/AttentionWeight"
NO_ADDITIONS = {"ob_space_add": 0, "act_space_add": 0}


def random_arrays(**settings):
    rng = np.random.default_rng(0)
    shapes = initial_weights(SourceGameConfig(use_sep_net=True, **settings))
    return {name: rng.normal(0, 0.3, array.shape).astype(np.float32) for name, array in shapes.items()}


def save(folder, arrays):
    return save_with_tf1(folder / "mini", arrays | {old_name(name): array for name, array in arrays.items()})


def dense(arrays, layer, x):
    return x @ arrays[f"{CONTROLLER}/{layer}/weights"] + arrays[f"{CONTROLLER}/{layer}/bias"]


def trunk(arrays, obs):
    return dense(arrays, "DenseLayer2", dense(arrays, "DenseLayer1", obs).clip(0)).clip(0)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


@pytest.mark.parametrize("kind", ["AdaptiveWeight", "AttentionWeight"])
def test_a_trained_sum_is_found_in_the_file_and_drawn_afresh_by_a_transfer(kind, tmp_path):
    arrays = random_arrays(weighted_sum_type=kind)
    path, (obs, obs_add) = save(tmp_path, arrays), np.split(np.random.default_rng(1).random((3, 24)), [20], axis=1)
    h2, h3 = trunk(arrays, obs), dense(arrays, "DenseLayer3", obs_add).clip(0)
    if kind == "AdaptiveWeight":
        h = (1 - arrays[SHARE]) * h2 + arrays[SHARE] * h3
    else:
        h = h2 / (1 + np.exp(-dense(arrays, "AttentionWeight", h3)))
    expected = softmax(np.hstack([dense(arrays, "output", h), dense(arrays, "output/add_output_layer", h)]))
    np.testing.assert_allclose(load_model(path).predict(obs, obs_add)["probs"], expected, atol=1e-5)
    assert tfdist("inspect", path, "--json").json()["weighted_sum_type"] == kind
    with pytest.raises(UserError, match=f"built with --weighted_sum_type={kind}"):
        load_model(path, weighted_sum_type="Add")

    config, restored = start(path, restore_from="source")
    own = [name for name in arrays if kind in name]
    assert config.weighted_sum_type == kind and all((restored.arrays[name] == arrays[name]).all() for name in own)
    _, transferred = start(path, weighted_sum_type=kind, initial_type="he")
    assert max(abs(transferred.arrays[name]).max() for name in own) <= (0 if kind == "AdaptiveWeight" else 0.002)
    assert not any(kind in name for name in start(path)[1].arrays)


def test_a_plain_file_is_not_given_a_trained_sum(tmp_path):
    with pytest.raises(UserError, match="built with --weighted_sum_type=AddWeight"):
        load_model(save(tmp_path, random_arrays()), weighted_sum_type="AdaptiveWeight")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [("AdaptiveWeight", SHARE), ("AttentionWeight", f"{GATE}/weights")])
def test_a_trained_sum_trains(kind, name, tmp_path):
    flags = ["--preset=stand_in", "--num_for_update=1", "--max_iters=1", "--epochs=1", "--initial_type=he"]
    tfdist("source_game", *flags, "--scale_inputs", f"--weight_type={kind}", *ALONE, f"--run_dir={tmp_path}")
    before, after = (load_checkpoint(tmp_path / f"model.ckpt-{step}").arrays for step in (0, 1))
    assert (before[name] != after[name]).any() and f"MiniPolicyNN/PPO/{name}/Adam" in after


class Hive(gymnasium.Env):
    """The sizes of the original's Zerg agent. Its one step always wins."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (21,)), gymnasium.spaces.Discrete(13)

    def reset(self, *, seed=None, options=None):
        return np.ones(21, np.float32), {}

    def step(self, action):
        return np.ones(21, np.float32), 1.0, True, False, {}


gymnasium.register("Hive-v0", Hive)


def test_another_race_predicts_exports_and_plays_its_own_game_only(tmp_path):
    arrays = random_arrays(base_inputs=21, base_actions=13, **NO_ADDITIONS)
    path, obs = save(tmp_path / "zerg", arrays), np.random.default_rng(1).random((3, 21), np.float32)
    expected = softmax(dense(arrays, "output", trunk(arrays, obs)))
    np.testing.assert_allclose(load_model(path).predict(obs)["probs"], expected, atol=1e-5)
    facts = tfdist("inspect", path, "--variables", "--json").json()
    assert (facts["base_inputs"], facts["base_actions"], len(facts["variables"])) == (21, 13, 24)
    tfdist("export", path, tmp_path / "exported")
    served = tf.saved_model.load(str(tmp_path / "exported")).signatures["serving_default"](obs=obs)
    np.testing.assert_allclose(served["probs"], expected, atol=1e-5)

    restore = [f"--restore_model_path={path}", *ALONE, f"--run_dir={tmp_path}/run"]
    for command in (["evaluate", path], ["thought_game", *restore], ["source_game", "--preset=stand_in", *restore]):
        assert "has 21 inputs and 13 actions" in tfdist(*command, status=2).err
    own = ["--env_name=Hive-v0", "--preset=2019", "--num_for_update=2", "--max_iters=1"]
    assert "--scale_inputs is for the Protoss" in tfdist("source_game", *restore, *own, "--scale_inputs", status=2).err
    tfdist("source_game", *restore, *own)
    assert tfdist("evaluate", tmp_path / "run", "--json").json()["win_rate"] == 1


@pytest.fixture
def arrays_2019(tmp_path, monkeypatch):
    """Of the checkpoint that the original ships, in its place."""
    arrays = {name.replace("/output/", "/tech_output/"): x / 100 for name, x in random_arrays(**NO_ADDITIONS).items()}
    monkeypatch.chdir(tmp_path)
    assert "no ./model/20190121-210229_mini/ here" in tfdist("thought_game", "--restore_model", *ALONE, status=2).err
    save(tmp_path / "model" / "20190121-210229_mini", arrays)
    return arrays


@pytest.mark.slow
def test_the_2019_thought_game(arrays_2019):
    flags = ["--restore_model=True", "--show_details=True", "--num_for_update=3", "--parallel=2", "--train_iters=1"]
    result = tfdist("thought_game", "--preset=2019", *flags, *ALONE, "--run_dir=run")
    assert (result.out.count("Result:"), result.out.count("minerals")) == (3, metrics("run")[0]["env_steps"])
    for name, array in restore_with_tf1("run/mini", arrays_2019).items():
        np.testing.assert_array_equal(array, arrays_2019[name])
    assert tfdist("inspect", "run", "--json").json()["family"] == "2019"
    assert "fresh weights" in tfdist("thought_game", "--preset=2019", "--train_iters=0", *ALONE, "--run_dir=new").err
    assert f"{VALUE_NET}/DenseLayer1/weights" in load_checkpoint("new").arrays


def test_the_2019_transfer_adds_nothing_and_any_other_says_what_it_adds(arrays_2019):
    flags = ["--preset=stand_in", "--restore_model_path=./model/20190121-210229_mini/", "--max_iters=0", *ALONE]
    assert "transfer" not in tfdist("source_game", "--preset=2019", *flags, "--run_dir=same").err
    assert load_model("same").predict(np.ones((1, 20)))["probs"].shape == (1, 10)
    said = tfdist("source_game", *flags, "--run_dir=other").err
    assert "fresh layers for 4 inputs and 5 actions" in said and "--preset=2019" in said
