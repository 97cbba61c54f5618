"""Against what the original computed with its own checkpoints."""

import types

import numpy as np
import pytest
import tensorflow as tf

import tfdist
from tests.legacy import legacy, original
from tests.unreal.fixtures import make_learner
from tfdist.envs.preprocessing.steps import NewestRgb, Resize
from tfdist.rl.environments.base import TrackedEnv
from tfdist.rl.learner import GRADIENT_NORM
from tfdist.rl.trajectory import PolicyInput
from tfdist.settings import Sources
from tfdist.unreal import losses
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.environment import OBSERVATION, make_environment
from tfdist.unreal.experience import RewardSample, Segment, UnrealBatch, pixel_change
from tfdist.unreal.legacy import fitted
from tfdist.unreal.network import UnrealPolicy


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * max(1.0, np.abs(expected).max()))


def sequence(frames, action_reward, actions, rewards):
    return Segment(
        frames,
        np.float32(action_reward),
        np.int32(actions),
        np.float32(rewards),
        np.array(20, np.int32),
        np.array(False),
    )


@pytest.fixture(scope="module", params=[("maze", "auto"), ("maze_early", "auto"), ("maze", "tensorflow")], ids="-".join)
def run(request):
    name, kernels = request.param
    folder = legacy(f"unreal/{name}")
    golden, model = dict(np.load(folder / "golden.npz")), tfdist.load_model(folder)
    batch = UnrealBatch(
        sequence(
            np.concatenate([golden["base_frames"], golden["base_boot_frame"][None]], dtype=np.float32),
            np.concatenate([golden["base_action_reward"], golden["base_boot_action_reward"][None]]),
            golden["base_actions"],
            golden["base_rewards"],
        ),
        (golden["base_c0"][0], golden["base_h0"][0]),
        sequence(*(golden[f"pc_{key}"] for key in ("frames", "action_reward", "actions", "pixel_change")))
        if "pc_q" in golden
        else None,
        sequence(golden["vr_frames"], golden["vr_action_reward"], np.zeros(20), golden["vr_rewards"]),
        RewardSample(golden["rp_frames"], np.array(golden["rp_target"].argmax(), np.int32)),
    )
    config = fitted(original(UnrealConfig, "unreal"), model.checkpoint, Sources(UnrealConfig))
    learner, replica, step = make_learner(config, model.checkpoint.arrays, kernels)
    params = {name: tf.constant(array) for name, array in model.weights.items()}
    return types.SimpleNamespace(
        golden=golden,
        model=model,
        batch=batch,
        learner=learner,
        replica=replica,
        params=params,
        step=step,
        config=config,
    )


def test_predict(run):
    golden = run.golden
    out = run.model.predict(golden["base_frames"], golden["base_action_reward"], (golden["base_c0"], golden["base_h0"]))
    assert run.model.system == "unreal"
    assert_close(out["probs"], golden["base_pi"])
    assert_close(out["values"], golden["base_v"])
    assert_close(out["state"], (golden["base_c"], golden["base_h"]))


def test_acting_a_step_at_a_time(run):
    golden, state = run.golden, np.concatenate(run.batch.state)[None]
    policy = UnrealPolicy(run.step, 4, [np.random.default_rng(0)], clip_rewards=False)
    for t, (*one_hot, reward) in enumerate(golden["base_action_reward"]):
        observations = np.array([(golden["base_frames"][t], np.argmax(one_hot), reward)], OBSERVATION)
        _, outputs, state = policy(PolicyInput(observations, None, state, np.zeros(1, int)))
        assert_close(outputs["probabilities"][0], golden["base_pi"][t])
        assert_close(outputs["values"][0], golden["base_v"][t])
        assert_close(state[0, 256:], golden["base_lstm_out"][t])


def test_auxiliary_outputs_and_targets(run):
    golden, params, batch = run.golden, run.params, run.batch
    assert_close(run.model.predict(golden["vr_frames"][:20], golden["vr_action_reward"][:20])["values"], golden["vr_v"])
    network = run.model.network
    rp = tf.nn.softmax(network.reward_logits(params, network.features(params, golden["rp_frames"])))
    assert_close(rp, golden["rp_probs"])
    assert_close(
        losses.n_step_returns(batch.rollout, np.float32(golden["base_boot_value"]), 0.99), golden["base_returns"]
    )
    assert_close(
        losses.n_step_returns(batch.value_replay, np.float32(golden["vr_boot_value"]), 0.99), golden["vr_returns"]
    )
    if batch.pixel_control:
        features = network.features(params, golden["pc_frames"])
        inputs = network.lstm_inputs(params, features, tf.constant(golden["pc_action_reward"], tf.float32))
        _, h = network.lstm(params, inputs[:20, None], *tf.zeros([2, 1, 256]))
        assert_close(network.pixel_q(params, h[:, 0]), golden["pc_q"])
        assert_close(
            losses.n_step_returns(batch.pixel_control, np.float32(golden["pc_boot_q_max"]), 0.9), golden["pc_returns"]
        )


def test_losses_gradients_and_update(run):
    golden, replica = run.golden, run.replica
    gradients = run.learner.gradients(losses.UnrealLoss.inputs(run.batch, run.config.gamma, run.config.entropy_beta))
    gradient, _, numbers = gradients
    unclipped, before = replica.layout.unpack_arrays(gradient), replica.weights.numpy()
    norm = run.learner.apply(gradients, float(golden["learning_rate"]))[GRADIENT_NORM]
    for term, value in numbers.items():
        assert_close(value, golden[f"loss_{term}"])
    assert_close(sum(numbers.values()), golden["loss_total"])
    assert_close(norm, golden["grad_global_norm"])
    assert_close(np.linalg.norm(gradient), norm)
    assert norm > 40, "the update below must be a clipped one"
    np.testing.assert_allclose([np.linalg.norm(part) for part in unclipped.values()], golden["grad_norms"], rtol=1e-3)

    change, mean_square, _ = replica.changes(before)
    checked = [name for name in unclipped if f"after_{name.split('/')[-1]}" in golden]
    assert len(checked) >= 5
    for name in checked:
        short = name.split("/")[-1]
        expected = golden[f"after_{short}"] - golden[f"before_{short}"]
        assert_close(unclipped[name], golden[f"grad_{short}"])
        assert_close(replica.layout.unpack_arrays(mean_square)[name], golden[f"rms_after_{short}"])
        actual = replica.layout.unpack_arrays(change)[name]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3 * np.abs(expected).max())


def test_default_learning_rate():
    golden = np.load(legacy("unreal/maze/golden.npz"))
    assert original(UnrealConfig, "unreal").learning_rate(2058) == pytest.approx(golden["learning_rate"], rel=1e-4)


def test_maze_episode():
    golden = np.load(legacy("unreal/maze/golden.npz"))
    maze = TrackedEnv(make_environment(UnrealConfig()), seed=0)
    np.testing.assert_array_equal(maze.observation.frame, golden["maze_frames"][0])
    for t, action in enumerate(golden["maze_actions"]):
        before = maze.observation.frame
        assert maze.step(action)[1] == golden["maze_terminals"][t]
        assert maze.observation.reward == golden["maze_rewards"][t]
        np.testing.assert_array_equal(maze.observation.frame, golden["maze_frames"][t + 1])
        assert_close(pixel_change(before, maze.observation.frame), golden["maze_pixel_change"][t])


def test_atari_frames():
    golden = np.load(legacy("unreal/maze/golden.npz"))
    states = [Resize(84, 84, "opencv")(NewestRgb(3)(picture)) for picture in golden["atari_raw"]]
    assert_close(np.array(states) / 255, golden["atari_state"])
    assert_close(list(map(pixel_change, states, states[1:])), golden["atari_pixel_change"])
