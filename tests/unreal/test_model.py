"""Loading, predicting, evaluating and exporting."""

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import save_with_tf1, tfdist
from tests.unreal.fixtures import BEACON, LSTM_NAMES, POLICY, VALUE, as_the_original_saved, random_weights
from tfdist import load_model
from tfdist.errors import UserError

RNG = np.random.default_rng(0)
FRAMES = RNG.integers(256, size=(5, 84, 84, 3), dtype=np.uint8)
ACTION_REWARD = RNG.random((5, 5), np.float32)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_with_tf1(tmp_path_factory.mktemp("run") / "checkpoint-12", random_weights())


@pytest.fixture(scope="module")
def model(saved):
    return load_model(saved)


@pytest.mark.parametrize("tensorflow", LSTM_NAMES)
def test_every_naming_gives_the_shared_weights(tmp_path, model, tensorflow):
    save_with_tf1(tmp_path / "checkpoint-1", as_the_original_saved(random_weights(), tensorflow, everything=True))
    np.testing.assert_equal(load_model(tmp_path).weights, model.weights)


def test_the_earliest_lstm_ignores_the_action_and_reward(tmp_path, model):
    save_with_tf1(tmp_path / "checkpoint-1", as_the_original_saved(random_weights(action_input=False), "0.12"))
    for network, same in ((load_model(tmp_path), True), (model, False)):
        one, other = (network.predict(FRAMES, rows)["values"] for rows in (ACTION_REWARD, -ACTION_REWARD))
        assert np.array_equal(one, other) == same


def test_a_head_that_a_flag_turns_off_is_left_out(saved):
    assert len(load_model(saved, use_pixel_change=False).weights) == 14


def test_the_state_carries_from_call_to_call(model):
    whole, head = model.predict(FRAMES, ACTION_REWARD), model.predict(FRAMES[:2], ACTION_REWARD[:2])
    tail = model.predict(FRAMES[2:], ACTION_REWARD[2:], state=head["state"])
    np.testing.assert_allclose(np.concatenate([head["probs"], tail["probs"]]), whole["probs"], atol=1e-6)
    np.testing.assert_allclose(tail["state"], whole["state"], atol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((FRAMES[0], ACTION_REWARD), "frames must be"),
        ((FRAMES, ACTION_REWARD[:, :4]), r"action_reward must be \[5, 5\]"),
        ((FRAMES, ACTION_REWARD, np.zeros((2, 8))), "state must be"),
    ],
)
def test_predict_names_a_wrong_shape(model, inputs, message):
    with pytest.raises(UserError, match=message):
        model.predict(*inputs)


def test_a_partial_checkpoint_lists_what_is_missing(tmp_path):
    arrays = random_weights()
    del arrays[VALUE[0]]
    with pytest.raises(UserError, match=r"Missing: net_-1/base_value/W_base_fc_v \[256, 1\]"):
        load_model(save_with_tf1(tmp_path / "checkpoint-1", arrays))


def test_evaluate_cuts_off_an_agent_that_only_walks_into_the_wall(tmp_path):
    save_with_tf1(tmp_path / "checkpoint-1", random_weights() | {POLICY[1]: np.float32([0, 0, 99, 0])})
    result = tfdist("evaluate", tmp_path, "--episodes=2", "--max_episode_steps=15", "--json").json()
    returns = {"mean_return": -15, "std_return": 0, "min_return": -15, "max_return": -15}
    assert result == {"env_name": "tfdist/Maze-v0", "episodes": 2, **returns, "mean_length": 15, "cut_off": 2}


def test_evaluate_takes_a_gymnasium_id(saved):
    result = tfdist("evaluate", saved, f"--env_name={BEACON}", "--episodes=1", "--json").json()
    assert (result["mean_length"], result["cut_off"]) == (5, 0)


def test_export(tmp_path, saved, model):
    tfdist("export", saved, tmp_path / "policy")
    loaded, zeros = tf.saved_model.load(str(tmp_path / "policy")), tf.zeros([1, 256])
    outputs = loaded.signatures["serving_default"](frames=FRAMES, action_reward=ACTION_REWARD, c=zeros, h=zeros)
    np.testing.assert_allclose(outputs["probs"], model.predict(FRAMES, ACTION_REWARD)["probs"], atol=1e-6)
