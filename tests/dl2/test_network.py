"""Networks, losses and checkpoints: by hand, against each other, and against the original."""

import functools
import math

import numpy as np
import pytest
import tensorflow as tf

import tfdist
from tests.dl2.support import random_weights, rng, tiny
from tests.helpers import save_with_tf1
from tests.legacy import legacy, original_flags
from tfdist.cluster.groups import Group
from tfdist.cluster.replica import Replica
from tfdist.dl2 import losses
from tfdist.dl2.config import POLICY, VALUE, DL2Config
from tfdist.dl2.decisions.actor import TraceActor
from tfdist.dl2.decisions.folded_policy import fold
from tfdist.dl2.losses import BidQLearning, bidding_loss
from tfdist.dl2.network import network_of
from tfdist.dl2.simulator.traces import generate_traces
from tfdist.errors import UserError
from tfdist.nn.compiler import Compiler
from tfdist.rl.learner import Learner

VARIANTS = [
    {},
    {"num_fcn_layers": 1, "batch_normalization": False, "type_binary": True},
    {"ps_worker": False, "skip_ts": False},
    {"job_central_representation": True, "bundle_action": False},
    {"job_central_representation": True, "nn_shortcut_conn": True, "num_fcn_layers": 3},
    {"attribute_central_representation": True, "inputs_gate": ("TYPE", "WORKERS")},
]
BIDDING = {"bidding": True, "unary_inputs": True, "bid_temperature": 1.0, "num_neurons_per_fcn": 24}
TANH = {"attribute_central_representation": True, "first_layer_tanh": True, "job_order_shuffle": True}


@pytest.mark.parametrize("values", [*VARIANTS, BIDDING, TANH, BIDDING | {"job_order_shuffle": True}])
def test_the_compiled_policy_computes_what_tensorflow_does(values):
    settings = tiny(**values)
    architecture = network_of(settings, POLICY)
    weights = random_weights(architecture)
    actor = TraceActor(settings, generate_traces(settings, 1, 1)[0], rng(), record=True)
    policy, states, drawn_from = fold(architecture, weights), [], []
    while len(states) < 30 and not actor.simulation.done:
        actor.simulation.open_slot()
        decisions = actor.schedule(policy)
        states.extend(decisions.states.copy())
        drawn_from.extend(decisions.probs.copy())
        actor.simulation.close_slot()
    assert len(states) >= 30
    masked = tf.nn.softmax(architecture.logits(weights, np.array(states))).numpy() * (np.array(drawn_from) > 0)
    np.testing.assert_allclose(drawn_from, masked / masked.sum(axis=1, keepdims=True), atol=2e-5)


@pytest.mark.parametrize("values", [{}, {"job_order_shuffle": True}, {"sched_window_size": 2}, {"ps_worker": False}])
@pytest.mark.parametrize("seed", range(3))
def test_a_greedy_bidder_decides_the_same_without_computing_probabilities(values, seed):
    settings = tiny(**BIDDING, select_action_max_prob=True, **values)
    network = network_of(settings, POLICY)
    weights = {name: rng(seed).normal(size=x.shape).astype(np.float32) for name, x in random_weights(network).items()}

    def allocations(record):
        actor = TraceActor(settings, generate_traces(settings, 1, 1)[0], rng(), record=record)
        policy = fold(network, weights)
        for _ in range(8):
            actor.simulation.open_slot()
            actor.schedule(policy)
            yield actor.decisions, actor.simulation.allocation()
            actor.simulation.close_slot()

    assert list(allocations(record=False)) == list(allocations(record=True))


def test_the_network_by_hand():
    settings = tiny(sched_window_size=1, inputs_gate=("TYPE", "STAY"), num_fcn_layers=1, num_neurons_per_fcn=2)
    weights = {
        "dense_net_1/W": [[1, -1], [2, 0]],
        "dense_net_1/b": [0, 1],
        "dense_net_1_bn/gamma": [2, 3],
        "dense_net_1_bn/beta": [0, 5],
        "value_output/W": [[1], [10]],
        "value_output/b": [0.5],
    }
    params = {f"{VALUE}/{name}": tf.constant(value, tf.float32) for name, value in weights.items()}
    value = network_of(settings, VALUE).values(params, tf.constant([[[3.0], [4.0]]]))
    # ReLU gives (11, 0), and the shift comes after it.
    assert float(value[0]) == pytest.approx(2 * 11 / math.sqrt(1 + 1e-5) + 10 * 5 + 0.5, rel=1e-6)


@pytest.mark.parametrize(
    ("function", "expected"),
    [("Cross_Entropy", -math.log(0.75) / 2), ("Mean_Square", 0.625 / 4), ("Absolute_Difference", 1.5 / 4)],
)
def test_imitation_loss_counts_an_empty_label_in_the_mean(function, expected):
    loss = losses.imitation_loss(tf.constant([[0.25, 0.75], [0.5, 0.5]]), tf.constant([1, -1]), function)
    assert float(loss) == pytest.approx(expected)


def policy_gradient(stored_probs, advantages, corrected):
    """For samples that took action 0, to which the network gives half of what the mask leaves."""
    logits = tf.constant([[0.0, 0.0, 7.0]] * len(advantages))
    with tf.GradientTape() as tape:
        tape.watch(logits)
        stored = tf.constant([[prob, 1 - prob, 0] for prob in stored_probs])
        loss, _ = losses.policy_loss(logits, stored, [0] * len(logits), tf.constant(advantages), 0.0, 1e-6, corrected)
    return float(loss), tape.gradient(loss, logits).numpy()


def test_the_originals_policy_gradient_uses_the_stored_probabilities():
    loss, gradient = policy_gradient([0.2], [3.0], corrected=False)
    assert loss == pytest.approx(-3 * math.log(0.2))
    np.testing.assert_allclose(gradient, [[-3 * 0.8, 3 * 0.8, 0]], rtol=1e-6)


@pytest.mark.parametrize("advantages", [[1.0, 1.0, -1.0, -1.0], [70.0, 70.0, 50.0, 50.0]])
def test_the_corrected_policy_gradient_is_clipped_and_ignores_the_rewards_scale(advantages):
    loss, gradient = policy_gradient([0.5, 0.2, 0.5, 0.8], advantages, corrected=True)
    # The ratios are 1, 2.5, 1 and 0.625, of which the second and the last have moved far enough.
    assert loss == pytest.approx(-(1 + 1.2 - 1 - 0.8) / 4, abs=1e-6)
    np.testing.assert_allclose(gradient, np.outer([-1, 0, 1, 0], [0.5, -0.5, 0]) / 4, atol=1e-6)


@pytest.mark.parametrize(("stored_probs", "advantages"), [([0.5], [3.0]), ([0.0, 1e-20], [1.0, -1.0])])
def test_the_corrected_policy_gradient_is_finite_for_one_sample_and_for_unlikely_actions(stored_probs, advantages):
    assert np.isfinite(policy_gradient(stored_probs, advantages, corrected=True)[1]).all()


def test_bidding_moves_towards_the_best_allowed_next_value():
    values = tf.constant([[1.0, 1.0, 1.0]])
    next_values = tf.constant([[[9.0, 1.03, 0.0], [9.0, 9.0, 9.0]]])
    allowed = tf.constant([[[False, True, True], [False, False, False]]])
    with tf.GradientTape() as tape:
        tape.watch(values)
        loss, errors = bidding_loss(values, next_values, allowed, tf.constant([0.0]), tf.constant([0.01, 0.01]))
    # Errors of 0.02, none, and -1, which is past the Huber threshold of 0.05.
    np.testing.assert_allclose(tape.gradient(loss, values), [[-0.4 / 3, 0, 1 / 3]], atol=1e-5)
    assert errors.numpy().tolist() == [-1]


@pytest.mark.parametrize(("agents", "renewed_at"), [(1, [0, 6]), (3, [0, 2, 4, 6]), (8, list(range(7)))])
def test_biddings_targets_age_with_the_steps_of_all_asynchronous_agents(agents, renewed_at):
    settings = tiny(**BIDDING, target_period=6)
    network = network_of(settings, POLICY)
    policy, learning = Replica(Group(POLICY, random_weights(network))), BidQLearning(settings, network)
    copied_at = set()
    for step in range(7):
        policy.weights.assign(tf.fill([network.size], float(step)))
        learning.before_step(policy, agents)
        copied_at.add(int(learning._target[0]))
    assert sorted(copied_at) == renewed_at


@pytest.mark.parametrize("scope", [POLICY, VALUE])
@pytest.mark.parametrize("values", VARIANTS)
def test_an_old_checkpoint_tells_its_own_architecture(tmp_path, values, scope):
    architecture = network_of(tiny(sched_window_size=7, **values), scope)
    weights = random_weights(architecture)
    model = tfdist.load_model(save_with_tf1(tmp_path / "old_3.ckpt", weights | architecture.constants()))
    states = rng().normal(size=(3, *architecture.settings.state_shape)).astype("f")
    if scope == POLICY:
        expected = {"probs": tf.nn.softmax(architecture.logits(weights, states))}
    else:
        expected = {"values": architecture.values(weights, states)[:, None]}
    np.testing.assert_equal(model.predict(states), {name: tensor.numpy() for name, tensor in expected.items()})


def test_flags_that_contradict_a_checkpoint_are_refused(tmp_path):
    prefix = save_with_tf1(tmp_path / "old.ckpt", random_weights(network_of(tiny(), POLICY)))
    with pytest.raises(UserError, match=r"policy_net/dense_net_1/W is \[24, 16\], needed \[30, 16\]"):
        tfdist.load_model(prefix, sched_window_size=5)
    with pytest.raises(UserError, match=r"takes \[N, 6, 4\]"):
        tfdist.load_model(prefix).predict(np.zeros((6, 4)))


def test_trained_batch_statistics_are_refused(tmp_path):
    network = network_of(tiny(), POLICY)
    moved = {name: array + 0.5 for name, array in network.constants().items()}
    with pytest.raises(UserError, match="trained batch statistics"):
        tfdist.load_model(save_with_tf1(tmp_path / "old.ckpt", random_weights(network) | moved))


@pytest.mark.parametrize("folder", ["sl_small", "sl_large", "rl_large"])
def test_the_originals_outputs_losses_and_gradients(folder):
    golden = dict(np.load(legacy(f"dl2/{folder}/golden.npz")))
    settings = original_flags(DL2Config, "dl2")
    models = [tfdist.load_model(path, **settings) for path in sorted(legacy(f"dl2/{folder}").glob("*.index"))]
    for model in models:
        [(name, output)] = model.predict(golden["states"]).items()
        np.testing.assert_allclose(output, golden[name], atol=1e-5)

    mode = folder[:2].upper()
    labels = golden["labels" if mode == "SL" else "actions"]
    batch = {"states": golden["states"], "actions": np.where(labels.any(axis=1), labels.argmax(axis=1), -1)}
    if mode == "RL":
        batch |= {"probs": golden["masked_probs"], "rewards": golden["rewards"][:, 0], "weights": np.ones(64)}
    batch = {name: tf.constant(array, tf.int32 if name == "actions" else tf.float32) for name, array in batch.items()}
    weights = {name: array for model in models for name, array in model.serving().weights.items()}
    config = models[0].config
    objective = losses.imitation_objective if mode == "SL" else losses.actor_critic_objective
    network = network_of(config)
    learner = Learner(functools.partial(objective, config, network), Compiler(network), Replica(Group("both", weights)))
    gradients, _, figures = learner.differentiate(batch | {"entropy_weight": 0.1})
    for name in {"policy_loss", "entropy", "value_loss"} & set(golden):
        np.testing.assert_allclose(figures[name], golden[name], rtol=1e-5)
    assert {name.removeprefix("gradnorm/") for name in golden if name.startswith("gradnorm/")} == set(gradients)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(np.linalg.norm(gradient), golden[f"gradnorm/{name}"], rtol=1e-4)
        if gradient.ndim == 1:
            np.testing.assert_allclose(gradient, golden[f"grad/{name}"], rtol=1e-4, atol=1e-5 * np.abs(gradient).max())
