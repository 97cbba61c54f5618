"""Advantages, losses, batch norm and the update, by hand and against the original."""

import numpy as np
import pytest
import tensorflow as tf

import tfdist
from tests.legacy import legacy, original
from tfdist.cluster.replica import Replica
from tfdist.nn.layers import BatchNorm
from tfdist.rl import distributions
from tfdist.rl.losses import clipped_surrogate
from tfdist.rl.trajectory import Trajectory
from tfdist.thought_sc2 import input_scale
from tfdist.thought_sc2.config import ThoughtGameConfig
from tfdist.thought_sc2.network import CONTROLLER, OLD_POLICY, POLICY, initial_weights, make_network
from tfdist.thought_sc2.rollouts import Played, make_shares
from tfdist.thought_sc2.thought_game import ThoughtGame, ThoughtGameWorker
from tfdist.thought_sc2.worker import minibatch_steps, ppo_loss, value_loss

assert_close = np.testing.assert_allclose


def make_worker(config, arrays=None):
    """A worker whose replicas hold `arrays`, by checkpoint name."""
    groups = ThoughtGame.groups(config)
    replicas = {group.name: Replica(group) for group in groups}
    worker = ThoughtGameWorker(config, tfdist.WorkerContext(0, 1, replicas, np.random.default_rng(0)))
    for group in groups:
        values = {**group.weights, **group.optimizer_state(), **(arrays or {})}
        pack = replicas[group.name].layout.pack_arrays
        slots = [pack({name: values[group.name_of_slot(name, slot)] for name in group.weights}) for slot in group.slots]
        powers = np.array([values[group.name_of_power(power)] for power in group.powers], np.float32)
        replicas[group.name].load([pack(values), *slots, powers])
    return worker, replicas


def games(obs, actions, probs, values, rewards, lengths, results, final_values):
    """Whole games side by side, from [steps, games] arrays that may hold anything after a game's end."""
    steps = np.arange(len(actions))[:, None]
    valid, last = steps < lengths, steps == lengths - 1
    observations = np.zeros((len(actions) + 1, len(lengths)), [("obs", np.float32, (1,))])
    observations["obs"][:-1, :, 0] = obs
    by_step = actions, rewards * valid, last * results, last & (results != 0), last & (results == 0), valid
    trajectory = Trajectory(observations, None, None, *by_step, {"probs": probs, "values": values}, None, [])
    return Played(trajectory, final_values)


def test_a_win_and_a_draw_worked_by_hand():
    # Two steps to a win, and one step to a draw whose last observation is worth 4. The 9s pad the shorter game.
    played = games(
        obs=np.array([[10, 30], [20, 9]]),
        actions=np.array([[1, 3], [2, 9]]),
        probs=np.array([[1, 0.5], [0, 9]]),
        values=np.array([[0.25, 1], [0.5, 9]]),
        rewards=np.array([[0, 0], [1, 9]]),
        lengths=np.array([2, 1]),
        results=np.array([1, 0]),
        final_values=np.array([7, 4]),
    )
    (share,) = make_shares([played], [2], gamma=0.5, gae_lambda=0.5, one_step=False)
    samples, gaes = share["samples"], np.array([0 + 0.25 * 0.5, 1 - 0.5, 0.5 * 4 - 1])
    assert samples["obs"].ravel().tolist() == [10, 20, 30]
    assert samples["returns"].tolist() == [0.5, 1, 0]
    assert share["mean_return"] == 0.25
    (one_step,) = make_shares([played], [2], gamma=0.5, gae_lambda=0.5, one_step=True)
    assert one_step["samples"]["returns"].tolist() == [0.5 * 0.5, 1, 0.5 * 4] and one_step["mean_return"] == 0.25
    assert_close(samples["advantages"], (gaes - gaes.mean()) / gaes.std(), rtol=1e-6)
    assert_close(samples["old_log_probs"], np.log([1, 1e-10, 0.5]), rtol=1e-6)

    first, second = make_shares([played, played], [1, 3], gamma=0.5, gae_lambda=0.5, one_step=False)
    assert [part["samples"]["obs"].ravel().tolist() for part in (first, second)] == [[10, 20], [30, 10, 20, 30]]
    assert_close(first["samples"]["advantages"], [-1, 1], rtol=1e-6)
    assert (second["results"].tolist(), second["episodes"].tolist()) == ([0, 1, 0], [[0, 1], [1, 2], [0, 1]])


def test_losses_worked_by_hand():
    ratios, advantages = tf.constant([1.5, 1.5, 0.5, 0.5]), tf.constant([1.0, -1, 1, -1])
    assert_close(clipped_surrogate(tf.math.log(ratios), tf.zeros(4), advantages, 0.2), [-1.2, 1.5, -0.5, 0.8], 1e-6)
    values, returns = tf.constant([0.0, 1]), tf.constant([1.0, 3])
    assert value_loss(values, returns, corrected=True) == (1 + 4) / 2
    assert value_loss(values, returns, corrected=False) == (1 + 9 + 0 + 4) / 4
    assert_close(distributions.entropy(tf.constant([[0.5, 0.5], [1, 0]])), [np.log(2), 0], 1e-6)


def test_batch_norm_worked_by_hand():
    params, moved = {"n/beta": 0.0, "n/gamma": 1.0, "n/moving_mean": 0.0, "n/moving_variance": 1.0}, {}
    assert_close(BatchNorm("n", 1)(params, tf.constant([[1.0], [5.0]]), updates=moved), [[-1], [1]], 1e-5)
    assert_close([moved["n/moving_mean"], moved["n/moving_variance"]], [[0.3], [0.9 + 0.8]], 1e-6)


def test_sampling_and_step_counts():
    probs = np.tile([0.25, 0, 0.75], (4, 1))
    assert distributions.sample(probs, np.array([0, 0.249, 0.25, 0.999])).tolist() == [0, 0, 2, 2]
    assert [minibatch_steps(count, ThoughtGameConfig()) for count in (99, 256, 4250)] == [20, 20, 170]


@pytest.mark.parametrize(("corrected", "mean"), [(False, -0.125), (True, 0)])
def test_the_normal_initialisers_mean(corrected, mean):
    weights = initial_weights(ThoughtGameConfig(initial_type="normal", corrected=corrected))
    assert weights[f"{CONTROLLER}/DenseLayer2/weights"].mean() == pytest.approx(mean, abs=0.01)


def test_scaling_changes_no_output_and_is_undone_exactly():
    config = ThoughtGameConfig(scale_inputs=True, use_sep_net=True, initial_type="he")
    trained = initial_weights(config)
    raw, obs = (
        input_scale.to_raw(trained, config.scale_inputs),
        np.random.default_rng(0).uniform(0, 99, (5, 20)).astype(np.float32),
    )
    network = make_network(config)
    inside, outside = (
        network(trained, input_scale.scaled({"obs": obs}, config.scale_inputs)),
        network(raw, {"obs": obs}),
    )
    assert_close(inside[0], outside[0], atol=1e-6)
    assert_close(inside[1], outside[1], rtol=1e-5)
    assert not np.array_equal(raw[f"{CONTROLLER}/DenseLayer1/weights"], trained[f"{CONTROLLER}/DenseLayer1/weights"])
    assert all(
        np.array_equal(array, trained[name]) for name, array in input_scale.from_raw(raw, config.scale_inputs).items()
    )


def test_the_compiled_loop_equals_single_steps_and_leaves_frozen_layers():
    config = ThoughtGameConfig(use_bn=True, freeze_head=True, batch_size=32, initial_type="he", learning_rate=1e-3)
    worker, replicas = make_worker(config)
    samples = worker.collect([{"games": 2, "seed": 0}], 1)[0]["samples"]
    samples["advantages"] = np.random.default_rng(0).normal(size=len(samples["actions"])).astype(np.float32)
    indices = np.random.default_rng(7).integers(len(samples["actions"]), size=(70, 32))
    job = {"samples": samples, "size": len(samples["actions"]), "seed": 7}
    worker.update([{**job, "rates": np.full(70, 1e-3)}])  # A chunk and a bit.
    stepwise, expected = make_worker(config)
    step = stepwise._learner.update
    for rows in indices:
        step({name: array[rows] for name, array in samples.items()}, 1e-3)
    for group in ("policy", "fixed"):
        assert_close(replicas[group].weights, expected[group].weights, rtol=1e-3, atol=1e-4)
    before, after = initial_weights(config), {**replicas["policy"].arrays(), **replicas["fixed"].arrays()}
    still = {name.removeprefix(CONTROLLER) for name in before if np.array_equal(before[name], after[name])}
    assert still == {f"/DenseLayer{layer}/{leaf}" for layer in "12" for leaf in ("weights", "bias")}


@pytest.fixture(scope="module")
def reference():
    data = dict(np.load(legacy("thought_game/ppo_update.npz")))
    return data, tfdist.load_checkpoint(legacy("thought_game/20200914-231257_source/mini")).arrays


def reference_batch(data):
    taken = data["old_probs"][np.arange(len(data["actions"])), data["actions"]]
    batch = {name: data[name].astype(np.float32) for name in ("obs", "advantages", "returns")}
    return {**batch, "actions": data["actions"].astype(np.int32), "old_log_probs": np.log(taken).astype(np.float32)}


def short(name):
    return name.removeprefix(f"{POLICY}/").replace("/", ".")


def test_advantages_match_the_original(reference):
    data, _ = reference
    lengths = data["episode_lengths"]
    ends = np.cumsum(lengths)
    rows = np.minimum(ends - lengths + np.arange(lengths.max())[:, None], ends[-1] - 1)
    steps = [data[name][rows] for name in ("actions", "values", "values", "rewards")]
    played = games(0, *steps, lengths, data["episode_results"], data["values_next"][ends - 1])
    (share,) = make_shares([played], [len(lengths)], ThoughtGameConfig.gamma, ThoughtGameConfig.gae_lambda, False)
    assert_close(share["samples"]["advantages"], data["advantages"], atol=1e-5)
    assert_close(share["samples"]["returns"], data["returns"], atol=1e-6)
    assert share["mean_return"] == pytest.approx(data["episode_returns"].mean())


@pytest.mark.parametrize(("corrected", "kind"), [(False, "broadcast"), (True, "per_sample")])
def test_losses_and_gradients_match_the_original(reference, corrected, kind):
    data, arrays = reference
    config = ThoughtGameConfig() if corrected else original(ThoughtGameConfig, "thought_game")
    params = {name: tf.constant(arrays[name]) for name in initial_weights(config)}
    batch = {name: tf.constant(array) for name, array in reference_batch(data).items()}
    old = {name: arrays[name.replace(POLICY, OLD_POLICY)] for name in params}
    assert_close(make_network(config)(old, batch)[0], data["old_probs"], atol=1e-6)
    with tf.GradientTape() as tape:
        tape.watch(params)
        terms = ppo_loss(*make_network(config)(params, batch, {}), batch, config)
    expected = [data[name] for name in ("loss_clip", f"loss_value_{kind}", "entropy", f"loss_total_{kind}")]
    assert_close(list(terms.values()), expected, atol=1e-5)
    for name, gradient in tape.gradient(terms["total"], params).items():
        assert_close(gradient, data[f"grad_{kind}.{short(name)}"], rtol=1e-3, atol=1e-5)


def test_the_adam_step_matches_the_original(reference):
    data, arrays = reference
    worker, replicas = make_worker(original(ThoughtGameConfig, "thought_game", batch_size=341), arrays)
    worker._learner.run(reference_batch(data), np.arange(341)[None], np.array([1e-4]))
    for name, after in replicas["policy"].arrays().items():
        assert_close(after - arrays[name], data[f"after_step.{short(name)}"] - arrays[name], atol=2e-7)
        assert not np.array_equal(after, arrays[name])


def test_batch_norm_in_training_matches_the_original():
    folder = legacy("thought_game/20200830-204713_mini")
    golden, model = np.load(folder / "golden.npz"), tfdist.load_model(folder)
    moved = {}
    probs, values = make_network(model.config)(model.checkpoint.arrays, {"obs": np.float32(golden["obs"])}, moved)
    assert_close(probs, golden["probs_train"], atol=1e-5)
    assert_close(values, golden["values_train"], atol=1e-5)
    for name in ("moving_mean", "moving_variance"):
        assert_close(moved[f"{CONTROLLER}/DenseLayer1/batch_norm/{name}"], golden[f"{name}_after"], rtol=1e-5)
