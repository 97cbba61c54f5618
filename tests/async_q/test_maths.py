"""The network and its update, against the original's outputs and numbers worked by hand."""

import collections
import functools

import numpy as np
import pytest
import tensorflow as tf

from tests.legacy import legacy
from tfdist import checkpoint
from tfdist.async_q import losses, worker
from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.network import BACKGROUND, as_target, make_network
from tfdist.async_q.worker import QLearner
from tfdist.cluster.groups import Group
from tfdist.cluster.replica import Replica
from tfdist.nn.compiler import Compiler
from tfdist.nn.optimizers import RMSProp
from tfdist.settings import arguments

FOLDERS = ["breakout_plain_v1", "breakout_dueling_v2"]
Transitions = collections.namedtuple("Transitions", "s_tm1 a_tm1 r_t discount_t s_t")


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * max(1, np.abs(expected).max()))


def initial_weights(config):
    return make_network(config).initial_weights(config.seed)


def tensors(arrays):
    return {name: tf.constant(array, tf.float32) for name, array in arrays.items()}


def one_step_targets(batch, q_t, selector_t):
    parts = batch.r_t, batch.discount_t, q_t, np.argmax(selector_t, axis=1), batch.discount_t == 0
    return np.float32(losses.lambda_targets(*(np.asarray(part)[None] for part in parts), 0)[0])


@functools.cache
def compiled(config, optimizer):
    weights = initial_weights(config)
    replicas = Replica(Group("online", weights, optimizer)), Replica(Group("target", as_target(weights)))
    network, by_name = make_network(config), dict(zip(("online", "target"), replicas, strict=True))
    return QLearner(network, Compiler(network, config.kernels), by_name, config.clip_norm, reuse=True), *replicas


def update(config, online, target, batch, learning_rate, optimizer=RMSProp(0.99, 0, 0.1)):  # noqa: B008
    """What one update returns, then its change and mean square by name."""
    learner, replica, target_replica = compiled(config, optimizer)
    fresh = [np.full(replica.layout.size, value, np.float32) for value in optimizer.slots.values()]
    replica.load([replica.layout.pack_arrays(online), *fresh])
    target_replica.load([target_replica.layout.pack_arrays(as_target(target))])
    learner.refresh()
    for half in np.split(batch.s_tm1, 2):
        learner.acting_q(half)
    selector = learner.online_q if config.double_q else learner.target_q
    targets = one_step_targets(batch, learner.target_q(batch.s_t), selector(batch.s_t))
    numbers = learner.update({"actions": batch.a_tm1, "targets": targets}, learning_rate)
    return numbers, *map(replica.layout.unpack_arrays, replica.changes(replica.layout.pack_arrays(online))[:2])


def loss_and_gradients(config, online, target, batch):
    """From an update that is neither clipped nor scaled: a mean square that stays 1, and no epsilon."""
    (loss, _), change, _ = update(config.replace(clip_norm=1e9), online, target, batch, 1.0, RMSProp(1, 0, 0))
    return loss, {name: -array for name, array in change.items()}


def reference(folder, **flags):
    path = legacy(f"async_q/{folder}")
    golden = np.load(path / "golden.npz")
    arrays = checkpoint.load(path).arrays
    weights = {str(name): arrays[name] for name in golden["var_names"]}
    states = np.ascontiguousarray(np.lib.stride_tricks.sliding_window_view(golden["frames"], 4, axis=0))
    discounts = np.float32(0.99 * (golden["terminals"] == 0))
    batch = Transitions(states[:-1], np.int32(golden["actions"]), np.float32(golden["rewards"]), discounts, states[1:])
    config = arguments.from_keywords(AsyncQConfig, "async_q", {"preset": "original", **flags}).resolve()
    config = config.replace(frame_shape=(84, 84), num_actions=golden["q"].shape[1], dueling="dueling" in folder)
    return golden, config, weights, states, batch


@pytest.mark.parametrize("kernels", ["auto", "tensorflow"])
@pytest.mark.parametrize("folder", FOLDERS)
def test_q_values_and_targets_equal_the_originals(folder, kernels):
    golden, config, online, states, batch = reference(folder, kernels=kernels)
    network = make_network(config)
    output = "prediction/adv_out/Matrix" if "dueling" in folder else "prediction/q/Matrix"
    target = online | {output: online[output][:, ::-1]}
    q = Compiler(network, kernels).predictor(network, lambda: online)(states)
    q_t = Compiler(network, kernels).predictor(network, lambda: target)(batch.s_t)
    assert_close(q, golden["q"])
    assert_close(q_t, golden["alt_target_q"])
    for case, selector in [("alt", q_t), ("double", q[1:])]:
        assert_close(one_step_targets(batch, q_t, selector), golden[f"{case}_targets"])
        (loss, _), *_ = update(config.replace(double_q=case == "double"), online, target, batch, 0.0)
        assert_close(loss, golden[f"{case}_loss"])


@pytest.mark.parametrize("kernels", ["auto", "tensorflow"])
@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize(("case", "bonus"), [("", 0), ("clip_", 100)])
def test_the_update_equals_the_originals(folder, case, bonus, kernels):
    golden, config, weights, _, batch = reference(folder, kernels=kernels)
    batch = batch._replace(r_t=batch.r_t + bonus)
    q_t = make_network(config)(weights, batch.s_t)
    loss, gradients = loss_and_gradients(config, weights, weights, batch)
    optimizer = RMSProp(config.decay, config.momentum, config.epsilon)
    _, change, mean_square = update(config, weights, weights, batch, float(golden["learning_rate"]), optimizer)
    assert_close(one_step_targets(batch, q_t, q_t), golden[f"{case}targets"])
    assert_close(loss, golden[f"{case}loss"])
    assert_close([np.linalg.norm(gradients[name]) for name in weights], golden[f"{case}grad_norms"])
    recorded = {name: key for name in weights if f"grad_{(key := '_'.join(name.split('/')[1:]))}" in golden}
    assert len(recorded) == 4
    for name, key in recorded.items():
        assert_close(gradients[name], golden[f"{case}grad_{key}"])
        assert_close(mean_square[name], golden[f"{case}rms_after_{key}"])
        expected = golden[f"{case}after_{key}"] - golden[f"before_{key}"]
        np.testing.assert_allclose(change[name], expected, rtol=1e-3, atol=1e-8)


TINY = AsyncQConfig(frame_shape=(2,), history_length=1, hidden_size=2, num_actions=2, double_q=True)
TINY_BATCH = Transitions(
    s_tm1=np.float32([[1, 2], [3, 4]]),
    a_tm1=np.int32([1, 0]),
    r_t=np.float32([1, -1]),
    discount_t=np.float32([0.5, 0]),
    s_t=np.float32([[2, 1], [5, 5]]),
)


def tiny_weights(q_matrix):
    """Both hidden layers pass a positive state on, so Q = state @ q_matrix."""
    matrices = {"l1": np.eye(2), "l3": np.eye(2), "q": q_matrix}
    return make_network(TINY).blank_weights() | {
        f"prediction/{name}/Matrix": np.float32(x) for name, x in matrices.items()
    }


def test_targets_loss_and_gradient_by_hand():
    # At the first next state the online Q is (2, 1) and the target's (10, 20).
    online_q, target_q = TINY_BATCH.s_t, tf.constant([[10.0, 20], [50, 50]])
    for selector, expected in [(target_q, [11, -1]), (online_q, [6, -1])]:
        targets = one_step_targets(TINY_BATCH, target_q, selector)
        assert targets.tolist() == expected
    loss, gradients = loss_and_gradients(TINY, tiny_weights(np.eye(2)), tiny_weights([[0, 10], [10, 0]]), TINY_BATCH)
    assert loss == ((6 - 2) ** 2 + (-1 - 3) ** 2) / 2
    assert gradients["prediction/q/bias"] == pytest.approx([4, -4])
    assert gradients["prediction/q/Matrix"] == pytest.approx(np.array([[12, -4], [16, -8]]))


def test_each_gradient_is_clipped_on_its_own():
    weights = tiny_weights(np.eye(2)), tiny_weights([[0, 10], [10, 0]])
    _, change, _ = update(TINY.replace(clip_norm=10.0), *weights, TINY_BATCH, 1.0, RMSProp(1, 0, 0))
    assert change["prediction/q/bias"] == pytest.approx([-4, 4])
    assert change["prediction/q/Matrix"] == pytest.approx(np.array([[12, -4], [16, -8]]) * -10 / np.sqrt(480))


def test_the_dueling_head_centres_the_advantages():
    network = make_network(TINY.replace(num_actions=3, dueling=True))
    weights = network.blank_weights() | {"prediction/value_out/bias": [10], "prediction/adv_out/bias": [1, 2, 6]}
    assert network(tensors(weights), tf.zeros([1, 2, 1])).numpy().tolist() == [[8, 9, 13]]


def random_case(**flags):
    rng = np.random.default_rng(0)
    config = AsyncQConfig(history_length=3, num_actions=3, hidden_size=24, initializer="he", clip_norm=2.0, **flags)
    before, after = rng.integers(256, size=(2, 10, *config.state_shape), dtype=np.uint8)
    actions, rewards = rng.integers(3, size=10, dtype=np.int32), rng.random(10, np.float32)
    batch = Transitions(before, actions, rewards, np.float32(np.arange(10) > 2), after)
    return config, initial_weights(config), initial_weights(config.replace(seed=1)), batch


@pytest.mark.parametrize("flags", [{"dueling": True}, {"layer_norm": True, "conv_filters": (16, 16, 16)}])
def test_kernels_and_kept_activations_change_no_update(flags):
    config, *case = random_case(frame_shape=(37, 45), double_q=True, **flags)
    ours, theirs = (
        tf.nest.flatten(update(config.replace(kernels=kind), *case, 0.1)) for kind in ("auto", "tensorflow")
    )
    for actual, expected in zip(ours, theirs, strict=True):
        assert np.any(expected)
        assert_close(actual, expected)


def test_the_activations_of_acting_cannot_be_used_for_other_observations():
    learner, *_ = compiled(TINY, RMSProp(1, 0, 0))
    batch = {"actions": TINY_BATCH.a_tm1, "targets": TINY_BATCH.r_t}
    learner.refresh()
    learner.acting_q(TINY_BATCH.s_tm1)
    with pytest.raises(ValueError, match="its own observations"):
        learner.update(batch | {"observations": TINY_BATCH.s_t}, 0.1)
    learner.update(batch, 0.1)
    with pytest.raises(ValueError, match="nothing has been kept"):  # The weights have changed since.
        learner.update(batch, 0.1)


def test_editing_the_loss_changes_what_trains_on_a_cpu(monkeypatch):
    case = random_case(frame_shape=(20, 20))
    _, plain = loss_and_gradients(*case)
    monkeypatch.setattr(worker, "q_loss", lambda *arguments, loss=worker.q_loss: -loss(*arguments))
    compiled.cache_clear()
    _, negated = loss_and_gradients(*case)
    compiled.cache_clear()
    assert np.any(plain["prediction/l1/w"])
    assert_close(negated["prediction/l1/w"], -plain["prediction/l1/w"])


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


def test_the_background_is_subtracted_and_never_trained():
    config, online, target, batch = random_case(frame_shape=(20, 20), subtract_background=True)
    online[BACKGROUND] = np.float32(batch.s_t[0])
    plain = make_network(config.replace(subtract_background=False))
    expected = plain(online, np.abs(batch.s_tm1 - online[BACKGROUND]))
    for states in (batch.s_tm1, tf.constant(batch.s_tm1)):
        assert_close(make_network(config)(online, states), expected)
    _, gradients = loss_and_gradients(config, online, target, batch)
    assert np.any(gradients["prediction/l1/w"]) and not np.any(gradients[BACKGROUND])
