"""The network and its update, against the original's outputs and numbers worked by hand."""

import numpy as np
import pytest
import tensorflow as tf

from tests.legacy import legacy
from tfdist import checkpoint
from tfdist.async_q import losses
from tfdist.async_q.architecture import as_target, weight_shapes
from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.learner import CpuLearner, GpuLearner
from tfdist.async_q.network import initial_weights, q_values
from tfdist.cluster.groups import Group
from tfdist.cluster.replica import Replica
from tfdist.nn.optimizers import RMSProp

FOLDERS = ["breakout_plain_v1", "breakout_dueling_v2"]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * max(1, np.abs(expected).max()))


def shapes(**settings):
    return weight_shapes(AsyncQConfig(**settings))


def tensors(arrays):
    return {name: tf.constant(array, tf.float32) for name, array in arrays.items()}


def update(learner_class, config, online, target, batch, learning_rate):
    """What one update returns, then its change and mean square by name."""
    replica = Replica(Group("online", online, RMSProp(0.99, 0, 0.1)))
    learner = learner_class(config, replica, Replica(Group("target", as_target(target))))
    learner.synchronise()
    batch = losses.Batch(*map(np.array, batch))
    numbers = learner.update(batch, learning_rate)
    return numbers, *map(replica.layout.unpack_arrays, replica.changes(replica.layout.pack_arrays(online))[:2])


def reference(folder):
    path = legacy(f"async_q/{folder}")
    golden = np.load(path / "golden.npz")
    arrays = checkpoint.load(path).arrays
    weights = {str(name): arrays[name] for name in golden["var_names"]}
    states = tf.constant(np.lib.stride_tricks.sliding_window_view(golden["frames"], 4, axis=0))
    batch = losses.Batch(
        states[:-1],
        tf.constant(golden["actions"].astype(np.int32)),
        tf.constant(golden["rewards"].astype(np.float32)),
        tf.constant(golden["terminals"].astype(bool)),
        states[1:],
    )
    return golden, weights, states, batch


@pytest.mark.parametrize("folder", FOLDERS)
def test_q_values_and_targets_equal_the_originals(folder):
    golden, weights, states, batch = reference(folder)
    online = tensors(weights)
    assert_close(q_values(online, states)[0], golden["q"])

    output = "prediction/adv_out/Matrix" if "dueling" in folder else "prediction/q/Matrix"
    target = online | {output: online[output][:, ::-1]}
    assert_close(q_values(target, batch.states_t)[0], golden["alt_target_q"])
    for case, double_q in [("alt", False), ("double", True)]:
        targets = losses.targets(online, target, batch, 0.99, double_q)
        assert_close(targets, golden[f"{case}_targets"])
        assert_close(losses.loss_and_gradients(online, batch, targets)[0], golden[f"{case}_loss"])


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize(("case", "bonus"), [("", 0), ("clip_", 100)])
def test_the_update_equals_the_originals(folder, case, bonus):
    golden, weights, _, batch = reference(folder)
    batch = batch._replace(rewards_t=batch.rewards_t + bonus)
    online = tensors(weights)

    targets = losses.targets(online, online, batch, 0.99, False)
    loss, _, gradients = losses.loss_and_gradients(online, batch, targets)
    (worker_loss, _), change, mean_square = update(
        CpuLearner, AsyncQConfig(), weights, weights, batch, float(golden["learning_rate"])
    )

    assert_close(targets, golden[f"{case}targets"])
    assert_close([loss, worker_loss], golden[f"{case}loss"])
    assert_close([np.linalg.norm(gradients[name]) for name in weights], golden[f"{case}grad_norms"])
    recorded = {name: key for name in weights if f"grad_{(key := '_'.join(name.split('/')[1:]))}" in golden}
    assert len(recorded) == 4
    for name, key in recorded.items():
        assert_close(gradients[name], golden[f"{case}grad_{key}"])
        assert_close(mean_square[name], golden[f"{case}rms_after_{key}"])
        expected = golden[f"{case}after_{key}"] - golden[f"before_{key}"]
        np.testing.assert_allclose(change[name], expected, rtol=1e-3, atol=1e-8)


def tiny_network(q_matrix):
    """Both hidden layers pass a positive state on, so Q = state @ q_matrix."""
    matrices = {"l1": np.eye(2), "l3": np.eye(2), "q": q_matrix}
    biases = {f"prediction/{layer}/bias": np.zeros(2) for layer in matrices}
    return tensors({f"prediction/{layer}/Matrix": matrix for layer, matrix in matrices.items()} | biases)


def test_targets_loss_and_gradient_by_hand():
    online, target = tiny_network([[1, 0], [0, 1]]), tiny_network([[0, 10], [10, 0]])
    batch = losses.Batch(
        states_tm1=tf.constant([[1.0, 2], [3, 4]]),
        actions_tm1=tf.constant([1, 0]),
        rewards_t=tf.constant([1.0, -1]),
        terminals_t=tf.constant([False, True]),
        states_t=tf.constant([[2.0, 1], [5, 5]]),
    )
    # At the first next state the online Q is (2, 1) and the target's (10, 20).
    assert losses.targets(online, target, batch, 0.5, double_q=False).numpy().tolist() == [11, -1]
    targets = losses.targets(online, target, batch, 0.5, double_q=True)
    assert targets.numpy().tolist() == [6, -1]

    loss, _, gradients = losses.loss_and_gradients(online, batch, targets)
    assert loss == ((6 - 2) ** 2 + (-1 - 3) ** 2) / 2
    assert gradients["prediction/q/bias"].numpy().tolist() == [4, -4]
    assert gradients["prediction/q/Matrix"].numpy().tolist() == [[12, -4], [16, -8]]


def test_the_dueling_head_centres_the_advantages():
    weights = {
        name: np.zeros(shape)
        for name, shape in shapes(frame_shape=(2,), history_length=1, num_actions=3, dueling=True).items()
    }
    weights |= {"prediction/value_out/bias": [10], "prediction/adv_out/bias": [1, 2, 6]}
    assert q_values(tensors(weights), tf.zeros([1, 2, 1]))[0].numpy().tolist() == [[8, 9, 13]]


def test_each_gradient_is_clipped_on_its_own():
    clipped = losses.clip_each(tensors({"large": [60, 80], "small": [3, 4], "zero": [0, 0]}), 40)
    assert {name: value.numpy().tolist() for name, value in clipped.items()} == {
        "large": [24, 32],
        "small": [3, 4],
        "zero": [0, 0],
    }


@pytest.mark.parametrize(
    "flags", [{"frame_shape": (37, 30), "dueling": True, "double_q": True}, {"frame_shape": (5,)}], ids=str
)
def test_the_two_learners_update_alike(flags):
    rng = np.random.default_rng(0)
    config = AsyncQConfig(history_length=3, num_actions=3, hidden_size=24, initializer="he", clip_norm=2.0, **flags)
    shape = (2, 10, *config.state_shape)
    before, after = rng.integers(256, size=shape, dtype=np.uint8) if config.images else rng.random(shape, np.float32)
    batch = (before, rng.integers(3, size=10, dtype=np.int32), rng.random(10, np.float32), np.arange(10) < 3, after)
    weights = initial_weights(config), initial_weights(config.replace(seed=1))
    ours, theirs = (tf.nest.flatten(update(kind, config, *weights, batch, 0.1)) for kind in (CpuLearner, GpuLearner))
    for actual, expected in zip(ours, theirs, strict=True):
        assert np.any(expected)
        assert_close(actual, expected)


def test_initial_weights_follow_the_original():
    weights = initial_weights(AsyncQConfig(frame_shape=(84, 84), num_actions=6))
    assert weights["prediction/l3/Matrix"].shape == (2592, 256)
    assert weights["prediction/l3/Matrix"].std() == pytest.approx(0.02, rel=0.01)
    assert np.abs(weights["prediction/l1/w"]).max() <= 0.04 < np.abs(weights["prediction/l3/Matrix"]).max()
    assert not weights["prediction/l1/biases"].any()


def test_he_weights_are_scaled_to_each_layers_inputs():
    weights = initial_weights(AsyncQConfig(frame_shape=(84, 84), num_actions=6, initializer="he"))
    variances = [weights[f"prediction/{name}"].var() for name in ("l1/w", "l3/Matrix", "q/Matrix")]
    assert variances == pytest.approx([2 / 256, 2 / 2592, 1 / 256], rel=0.1)
