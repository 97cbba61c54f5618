"""The learner, on a loss whose gradient is its batch, with plain gradient descent."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tfdist import SGD, Group, nn, rl
from tfdist.cluster.replica import Replica
from tfdist.rl.learner import shuffled_batches

BATCH = {"a": np.float32([[3]]), "b": np.float32([[4]])}


def linear(params, batch, effects):
    effects.updates["calls"] = params["calls"] + 1
    loss = tf.reduce_mean(params["a"] * batch["a"] + params["b"] * batch["b"])
    return loss, {"loss": loss}


def learner_of(loss=linear, **options):
    trained = Replica(Group("trained", {"a": np.zeros(1), "b": np.zeros(1)}, SGD()))
    untrained = Replica(Group("untrained", {"calls": np.zeros(1), "constant": np.ones(1)}))

    def values():
        return [array.item() for array in (trained.arrays() | untrained.arrays()).values()]

    return rl.Learner(loss, nn.Compiler(nn.Network()), trained, untrained, **options), values


@pytest.mark.parametrize(
    ("options", "step", "norm"),
    [({}, [3, 4], None), ({"max_norm": 1.0}, [0.6, 0.8], 5), ({"max_norm": 3.5, "clip_each": True}, [3, 3.5], None)],
)
def test_an_update_clips_steps_and_keeps_side_effects_whether_whole_or_in_halves(options, step, norm):
    learner, values = learner_of(**options)
    assert learner.update(BATCH, rate=1).get("train/gradient_norm") == norm
    assert values() == pytest.approx([-step[0], -step[1], 1, 1])
    gradients = learner.gradients(dict(reversed(BATCH.items())))
    assert values() == pytest.approx([-step[0], -step[1], 1, 1])
    learner.apply(gradients, rate=2)
    assert values() == pytest.approx([-3 * step[0], -3 * step[1], 2, 1])
    learner.update(dict(reversed(BATCH.items())), rate=-3)
    assert values() == pytest.approx([0, 0, 3, 1], abs=1e-6)


def test_a_penalty_joins_the_loss():
    def penalised(params, batch, effects):
        effects.penalty = 10 * params["a"][0]
        return linear(params, batch, effects)

    learner, values = learner_of(penalised)
    learner.update(BATCH, rate=1)
    assert values()[:2] == [-13, -4]


@pytest.mark.parametrize("batch_size", [1, 2], ids=["in a compiled loop", "one by one"])
def test_each_minibatch_is_taken_once_at_its_own_rate(batch_size):
    learner, values = learner_of(example=BATCH, batch_size=batch_size, steps_per_call=2)
    samples = {"a": np.float32([[1], [2], [3]]), "b": np.zeros((3, 1))}
    report = learner.run(samples, np.array([[2], [0], [1]]), np.array([100, 10, 1]))
    assert values() == [-312, 0, 3, 1]
    assert report["loss"] == -310 * 2


def test_the_activations_of_acting_only_serve_the_observations_that_gave_them():
    network = nn.Sequential(nn.Conv2D("conv", (4, 4, 1), 2, 2, 2, "relu", kernel=nn.init.ones))
    observations = np.arange(32, dtype=np.float32).reshape(2, 1, 4, 4, 1)

    def loss(params, batch, effects):
        return tf.reduce_sum(network(params, batch["observations"]) ** 2), {}

    replicas = [Replica(Group("q", network.initial_weights(0), SGD())) for _ in range(2)]
    compiler = nn.Compiler(network)
    plain, reusing = (rl.Learner(loss, compiler, replica) for replica in replicas)
    acted = compiler.predictor(network, replicas[1].snapshot, keep=True)
    for batch in observations:
        acted(batch)
    with pytest.raises(ValueError, match="its own observations"):
        reusing.update({"observations": observations[0]}, 0.001, acted)
    reusing.update({}, 0.001, acted)
    plain.update({"observations": observations[:, 0]}, 0.001)
    assert replicas[1].weights.numpy() == pytest.approx(replicas[0].weights.numpy())
    assert (replicas[0].weights.numpy() < 0).all()
    with pytest.raises(ValueError, match="nothing has been kept"):  # Those activations were of the old weights.
        reusing.update({}, 0.001, acted)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=4).filter(sum), st.integers(1, 40), st.integers(1, 4))
def test_every_epoch_has_every_sample_and_every_minibatch_is_full_and_evenly_shared(sizes, batch_size, epochs):
    samples, batches = sum(sizes), shuffled_batches(np.random.default_rng(0), sizes, batch_size, epochs)
    parts = (batches < sizes[0]).sum(axis=1)
    assert np.abs(parts - batch_size * sizes[0] / samples).max() <= len(sizes)
    assert batches.shape[1] == batch_size
    assert batches.size < samples * epochs + batch_size
    passes = batches.ravel()[: samples * epochs].reshape(epochs, samples)
    assert (np.sort(passes) == np.arange(samples)).all()
