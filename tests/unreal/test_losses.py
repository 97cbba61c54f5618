"""The loss, on numbers worked by hand and against a step-by-step reading of its definition."""

import math

import numpy as np
import pytest
import tensorflow as tf

from tests.unreal.fixtures import CONV1, DENSE, make_learner, random_weights
from tfdist.unreal import losses
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.experience import RewardSample, Segment, UnrealBatch
from tfdist.unreal.network import LSTM_NAMES, make_network, names

STEPS = 4


def sequence(rewards, length, terminal=False, rng=None):
    rng = rng or np.random.default_rng(0)
    return Segment(
        rng.integers(256, size=(STEPS + 1, 84, 84, 3), dtype=np.uint8),
        rng.random((STEPS + 1, 5), np.float32),
        np.array([1, 0, 3, 2], np.int32),
        np.array(rewards, np.float32),
        np.array(length, np.int32),
        np.array(terminal),
    )


@pytest.mark.parametrize(
    ("length", "terminal", "gamma", "expected"),
    [
        (4, False, 0.5, [2.5, 3, 6, 8]),
        (3, False, 0.5, [2.5, 3, 6]),
        (2, False, 0.5, [3, 4]),
        (3, True, 0.5, [1.5, 1, 2]),
        (3, False, 0.0, [1, 0, 2]),
    ],
)
def test_returns(length, terminal, gamma, expected):
    returns = losses.n_step_returns(sequence([1, 0, 2, 4], length, terminal), tf.constant(8.0), gamma)
    np.testing.assert_allclose(returns[:length], expected)


def test_policy_loss_skips_padding_and_survives_a_zero_probability():
    logits = tf.math.log([[0.5, 0.5, 0, 0], [0.25] * 4, *[[1, 0, 0, 0]] * 3])
    policy, value = losses.a3c(logits, tf.zeros(5), sequence([3, -1, 9, 9], 2), gamma=0.0, entropy_beta=0.1)
    assert float(policy) == pytest.approx(3 * math.log(2) - math.log(4) - 0.1 * math.log(8))
    assert float(value) == 0.25 * (3**2 + 1)


def test_learning_rate():
    config = UnrealConfig(max_time_step=1000)
    assert [config.learning_rate(step) for step in (0, 750, 2000)] == pytest.approx([7.0711e-4, 1.7678e-4, 0], rel=1e-4)


def test_entropy_weight():
    moving = UnrealConfig(max_time_step=1000, entropy_beta=0.4, final_entropy_beta=0.1)
    assert [moving.entropy_weight(step) for step in (0, 500, 2000)] == pytest.approx([0.4, 0.2, 0.1])
    assert UnrealConfig(max_time_step=1000).entropy_weight(500) == 0.001


def test_discount():
    moving = UnrealConfig(max_time_step=1000, gamma=0, final_gamma=0.99)
    assert [moving.discount(step) for step in (0, 500, 2000)] == pytest.approx([0, 0.9, 0.99])
    assert UnrealConfig(max_time_step=1000).discount(500) == 0.99


def test_initial_weights():
    arrays = random_weights()
    assert len(arrays) == 20
    fan_ins = {CONV1: 192, DENSE: 2592, names("pc_deconv", "pc_deconv_a"): 512, names("rp_fc", "rp_fc1"): 7776}
    for (weight, bias), fan_in in fan_ins.items():
        assert np.abs(arrays[weight]).max() == pytest.approx(fan_in**-0.5, rel=0.01)
        assert 0 < np.abs(arrays[bias]).max() <= fan_in**-0.5
    assert np.abs(arrays[LSTM_NAMES[0]]).max() == pytest.approx(math.sqrt(6 / (517 + 1024)), rel=0.01)
    assert not arrays[LSTM_NAMES[1]].any()


def by_definition(params, batch, config):
    network, corrected = make_network(config), config.corrected

    def errors(sequence, state, head, gamma, fresh_bootstrap):
        outputs, length = [], int(sequence.length)
        for t in range(length + 1):
            state = zeros if t == length and fresh_bootstrap else state
            state = network.step(params, sequence.frames[t, None], sequence.action_reward[t, None], *state)[2:]
            outputs.append(state[1])
        total = 0.0 if sequence.terminal else head(outputs[-1], None).numpy()
        for t in reversed(range(length)):
            total = sequence.rewards[t] + gamma * total
            yield total - head(outputs[t], sequence.actions[t]), outputs[t], sequence.actions[t]

    def value(h, _):
        return network.value(params, h)[0, 0]

    def q(h, action):
        all_q = network.pixel_q(params, h)[0]
        return tf.reduce_max(all_q, axis=2) if action is None else all_q[..., action]

    zeros = (tf.zeros([1, 256]),) * 2
    terms = dict.fromkeys(["policy", "value", "pc", "vr"], 0.0)
    for error, h, action in errors(batch.rollout, [part[None] for part in batch.state], value, config.gamma, False):
        pi = tf.nn.softmax(network.policy(params, h))[0]
        entropy = -tf.reduce_sum(pi * tf.math.log(pi))
        terms["policy"] -= float(error) * tf.math.log(pi[action]) + config.entropy_beta * entropy
        terms["value"] += 0.25 * error**2
    for error, _, _ in errors(batch.pixel_control, zeros, q, config.gamma_pc, not corrected):
        terms["pc"] += config.pixel_change_lambda * 0.5 * tf.reduce_sum(error**2)
    for error, _, _ in errors(batch.value_replay, zeros, value, config.gamma, not corrected):
        terms["vr"] += 0.5 * error**2
    frames, label = batch.reward_prediction
    logits = network.reward_logits(params, network.features(params, frames))
    return terms | {"rp": -tf.nn.log_softmax(logits)[0, label]}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, atol=1e-4 * np.abs(value).max(), err_msg=name)


def random_batch(config, terminal=False):
    rng = np.random.default_rng(1)
    frames = rng.integers(256, size=(3, 84, 84, 3), dtype=np.uint8)
    return UnrealBatch(
        sequence(rng.normal(size=STEPS), 3, terminal, rng),
        tuple(rng.random((2, 256), np.float32)),
        sequence(rng.random((STEPS, 20, 20)) / 10, 2, terminal, rng) if config.use_pixel_change else None,
        sequence(rng.normal(size=STEPS), STEPS, terminal, rng) if config.use_value_replay else None,
        RewardSample(frames, np.array(2, np.int32)) if config.use_reward_prediction else None,
    )


@pytest.mark.parametrize(("corrected", "terminal"), [(False, False), (True, False), (True, True)])
def test_padded_batch_against_the_definition(corrected, terminal):
    config = UnrealConfig(num_actions=4, gamma=0.9, gamma_pc=0.8, entropy_beta=0.1, corrected=corrected)
    arrays, batch = {name: 2 * array for name, array in random_weights().items()}, random_batch(config, terminal)
    params = {name: tf.constant(array) for name, array in arrays.items()}
    with tf.GradientTape() as tape:
        tape.watch(params)
        terms = by_definition(params, batch, config)
        total = sum(terms.values())
    learner, replica, _ = make_learner(config, arrays, "auto")
    gradient, _, numbers = learner.gradients(losses.UnrealLoss.inputs(batch, config.gamma, config.entropy_beta))
    assert_same(numbers | replica.layout.unpack_arrays(gradient), terms | tape.gradient(total, params))


@pytest.mark.parametrize(
    "flags",
    [
        {"use_pixel_change": False, "action_input": False},
        {"use_value_replay": False, "use_reward_prediction": False},
        {"use_pixel_change": False, "use_value_replay": False, "use_reward_prediction": False},
    ],
    ids=str,
)
def test_both_kinds_of_kernel_act_and_update_alike(flags):
    config = UnrealConfig(num_actions=4, grad_norm_clip=0.5, **flags)
    arrays, batch, results = make_network(config).initial_weights(3), random_batch(config), []
    for kernels in ("auto", "tensorflow"):
        learner, replica, step = make_learner(config, arrays, kernels)
        numbers = learner.apply(learner.gradients(losses.UnrealLoss.inputs(batch, 0.99, 0.001)), rate=0.1)
        change = replica.weights.numpy() - replica.layout.pack_arrays(arrays)
        outputs = step(batch.rollout.frames[:1], batch.rollout.action_reward[:1], *(x[None] for x in batch.state))
        results.append({**numbers, "change": change, **dict(zip("pvch", outputs, strict=True))})
        # The mean square is still about 1, so the step is the clipped gradient's, times 0.1 / sqrt(0.99 + 0.1).
        assert np.linalg.norm(change) == pytest.approx(0.5 * 0.1 / math.sqrt(1.09), rel=0.01)
    assert_same(*results)
