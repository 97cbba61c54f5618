"""The added inputs, added actions and image tower: by hand, and against what the original computed."""

import functools
import itertools
import math
import zlib

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import save_with_tf1
from tests.legacy import legacy
from tfdist import UserError, load_checkpoint, load_model
from tfdist.checkpoint import write
from tfdist.nn.compiler import Compiler
from tfdist.thought_sc2.network import CONTROLLER, RESNET, initial_weights, make_network
from tfdist.thought_sc2.source_game.config import SourceGameConfig
from tfdist.thought_sc2.source_game.trainer import SourceGame


def weights(**settings):
    return initial_weights(SourceGameConfig(**settings))


def golden(name):
    return np.load(legacy(f"thought_game/{name}/golden.npz"))


@pytest.mark.parametrize(
    ("name", "settings", "suffix"),
    [
        ("made_add_source", {}, ""),
        ("made_add_source", {"weighted_sum_type": "Add"}, "_sum_add"),
        ("made_addbn_source", {}, ""),
    ],
)
def test_outputs_equal_the_originals(name, settings, suffix):
    expected = golden(name)
    outputs = load_model(legacy(f"thought_game/{name}"), **settings).predict(expected["obs"], expected["obs_add"])
    for key in ("probs", "values"):
        np.testing.assert_allclose(outputs[key], expected[key + suffix], rtol=0, atol=1e-5)


def test_the_tower_equals_the_originals(tmp_path):
    expected, made = golden("made_image"), {}
    for name, sizes in zip(expected["variable_names"].tolist(), expected["variable_shapes"], strict=True):
        shape = tuple(map(int, sizes.split(",")))
        u = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
        if name.endswith("kernel"):
            made[name] = np.float32(u * math.sqrt(3 / math.prod(shape[:-1])))
        else:
            made[name] = np.float32(1 + 0.5 * u if name.endswith(("gamma", "moving_variance")) else 0.1 * u)
    ours = {name: array.shape for name, array in weights(add_image=True).items() if name.startswith(RESNET)}
    assert ours == {name: array.shape for name, array in made.items()}

    network = make_network(SourceGameConfig(add_image=True))
    cases = [("image_features", None, 1e-5), ("image_features_train", {}, 1e-4)]
    for kernels, (key, updates, tolerance) in itertools.product(["auto", "tensorflow"], cases):
        tower = functools.partial(network.tower, made, expected["obs_map"], updates)
        actual = Compiler(network, kernels).on_batches(lambda f=tower: f(), [])()
        np.testing.assert_allclose(actual, expected[key], 0, tolerance)

    rest = load_checkpoint(legacy("thought_game/made_add_source"))
    write(rest.replace(path=tmp_path / "mini", arrays={**rest.arrays, **made}, command="source_game"))
    outputs = load_model(tmp_path).predict(expected["obs"], expected["obs_add"], expected["obs_map"])
    for key in ("probs", "values"):
        np.testing.assert_allclose(outputs[key], expected[key], rtol=0, atol=1e-5)


def test_the_rate_equals_the_originals():
    expected = golden("made_add_source")
    np.testing.assert_allclose(
        SourceGame(SourceGameConfig()).learning_rates(expected["lr_steps"]), expected["lr_values"], rtol=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "rates"),
    [({}, [1e-4, 5.5e-5, 1e-5]), ({"ob_space_add": 0}, [1e-4] * 3), ({"decay_steps": 0}, [1e-4] * 3)],
)
def test_the_rate_decays_only_with_added_inputs(settings, rates):
    np.testing.assert_allclose(
        SourceGame(SourceGameConfig(**settings)).learning_rates(np.array([0, 15_000, 30_000])), rates, 1e-6
    )


@pytest.mark.parametrize(
    ("kind", "image", "value"),
    [("AddWeight", False, 1.45), ("Add", False, 21), ("AddWeight", True, 3.7), ("Add", True, 111)],
)
def test_weighted_sums(kind, image, value):
    config = SourceGameConfig(weighted_sum_type=kind, add_image=image)
    params = {name: np.zeros_like(array) for name, array in initial_weights(config).items()}
    params[f"{CONTROLLER}/DenseLayer2/bias"][0] = 1
    params[f"{CONTROLLER}/DenseLayer3/weights"][2, 0] = 5
    params[f"{RESNET}/resnet_out/dense/bias"] = np.float32([100] + [0] * 63)
    params[f"{CONTROLLER}/DenseLayer4/weights"][0] = 1
    params[f"{CONTROLLER}/output/add_output_layer/bias"][4] = math.log(6)
    inputs = {"obs": tf.zeros([1, 20]), "obs_add": tf.constant([[0.0, 0, 2, 0]]), "obs_map": tf.zeros([1, 32, 32, 10])}
    probs, values = make_network(config)(params, inputs)
    np.testing.assert_allclose(values, [value], 1e-6)
    np.testing.assert_allclose(probs, [[0.05] * 14 + [0.3]], 1e-6)


def test_the_tower_starts_alike_whatever_the_initial_type():
    arrays = {name: x for name, x in weights(add_image=True, initial_type="zeros").items() if name.startswith(RESNET)}
    assert (len(arrays), sum(array.size for array in arrays.values())) == (110, 712_592)
    assert arrays[f"{RESNET}/resblock_3_1/conv_1/conv2d/kernel"].std() == pytest.approx(0.02, rel=0.02)
    assert not any(array.any() for name, array in arrays.items() if name.endswith("bias"))


@pytest.mark.parametrize(
    ("kind", "corrected", "mean", "deviation"),
    [
        ("original", False, 0, 0.002 / math.sqrt(3)),
        ("normal", False, -1 / 8, 1 / 8),
        ("normal", True, 0, 1 / 8),
        ("xavier", False, 0, math.sqrt(2 / (64 + 200))),
        ("xavier", True, 0, math.sqrt(2 / (64 + 10))),
        ("he", False, 0, math.sqrt(2 / 64)),
        ("anything", False, 0, 0),
    ],
)
def test_initialisers(kind, corrected, mean, deviation):
    arrays = weights(initial_type=kind, corrected=corrected, act_space_add=200)
    drawn = arrays[f"{CONTROLLER}/output/weights"]
    assert drawn.mean() == pytest.approx(mean, abs=0.15 * deviation)
    assert drawn.std() == pytest.approx(deviation, rel=0.1)
    assert arrays[f"{CONTROLLER}/output/bias"].any() == (kind not in ("he", "anything"))


def test_an_old_file_shows_its_additions_and_predict_names_what_is_missing(tmp_path):
    model = load_model(save_with_tf1(tmp_path / "mini", weights(ob_space_add=3, act_space_add=2)))
    assert model.predict(np.ones((2, 20)), np.ones((2, 3)))["probs"].shape == (2, 12)
    with pytest.raises(UserError, match="needs obs_add of shape"):
        model.predict(np.ones((2, 20)))
    with pytest.raises(UserError, match="differ in length"):
        model.predict(np.ones((2, 20)), np.ones((1, 3)))
