"""Keras models and `tf.Module`s as layers."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfdist.errors import UserError
from tfdist.nn.compiler import Compiler
from tfdist.nn.network import Network
from tfdist.nn.torso import SideEffects, Torso

X = np.float32([[1, 2], [3, 6]])


def network_of(build, shape=(2,), seed=0):
    network = Network()
    return network, network.add(Torso("torso", build, tf.TensorSpec([None, *shape]), seed, "--network=mine"))


def normalised():
    layers = keras.layers
    dense = layers.Dense(3, kernel_regularizer=keras.regularizers.L2(0.5))
    return keras.Sequential([layers.BatchNormalization(momentum=0.5), dense, layers.Dropout(0.5)])


class Module(tf.Module):
    """Has its own variables, a module inside it, a Keras layer and a traced method."""

    def __init__(self):
        super().__init__()
        self.inner = tf.Module()
        self.inner.scales = [tf.Variable(tf.random.normal([2]), name="scale")]
        self.dense = keras.layers.Dense(2, use_bias=False)

    @tf.function(autograph=False)
    def __call__(self, x):
        return self.dense(x * self.inner.scales[0])


class Counter(tf.Module):
    def __init__(self):
        super().__init__()
        self.seen = tf.Variable(0, trainable=False, name="seen")

    def __call__(self, x, training):
        if training:
            self.seen.assign_add(tf.shape(x)[0])
        return x


def test_a_keras_model_is_a_function_of_the_weights_that_it_is_given():
    network, torso = network_of(normalised)
    weights = network.initial_weights(0)
    assert network.untrained == {"torso/2_moving_mean", "torso/3_moving_variance"}
    weights |= {"torso/4_kernel": np.ones((2, 3), np.float32), "torso/2_moving_mean": np.float32([1, 2])}
    assert torso(weights, tf.constant(X)).numpy() == pytest.approx(np.array([[0] * 3, [6] * 3]), abs=0.01)

    effects = SideEffects()
    torso(weights, tf.constant(X), effects=effects)
    assert effects.updates["torso/2_moving_mean"].numpy().tolist() == [1.5, 3]
    assert effects.penalty.numpy() == 3


def test_dropout_differs_from_one_compiled_training_pass_to_the_next():
    network, torso = network_of(lambda: keras.layers.Dropout(0.5), shape=(64,))
    passes = Compiler(network, "auto").function(lambda x: torso({}, x, effects=SideEffects()))
    first, second = (passes(tf.ones([1, 64])).numpy() for _ in range(2))
    assert set(first.ravel()) == {0, 2} and (first != second).any()


def test_a_module_has_gradients_for_its_variables_and_its_keras_layers():
    network, torso = network_of(Module)
    assert network.shapes == {"torso/0_scale": (2,), "torso/1_kernel": (2, 2)}
    for scale in (1.0, 2.0):
        weights = {"torso/0_scale": tf.fill([2], scale), "torso/1_kernel": tf.eye(2)}
        with tf.GradientTape() as tape:
            tape.watch(weights)
            total = tf.reduce_sum(torso(weights, tf.constant(X)))
        assert total.numpy() == 12 * scale
        assert tape.gradient(total, weights)["torso/0_scale"].numpy().tolist() == [4, 8]


def test_a_module_updates_its_own_state_in_training():
    _, torso = network_of(Counter)
    torso({"torso/0_seen": tf.constant(5.0)}, tf.constant(X), effects=(effects := SideEffects()))
    assert effects.updates["torso/0_seen"].numpy() == 7


@pytest.mark.parametrize("build", [normalised, Module])
def test_the_seed_fixes_the_names_and_the_fresh_weights(build):
    first, again, other = (network_of(build, seed=seed)[0].initial_weights(0) for seed in (1, 1, 2))
    np.testing.assert_equal(first, again)
    assert first.keys() == other.keys() and any((first[name] != other[name]).any() for name in first)


class Drawing(keras.layers.Layer):
    """Draws from every global generator as it is built."""

    def __init__(self):
        super().__init__()
        self.shift = random.random() + np.random.rand() + float(tf.random.uniform([]) + keras.random.uniform([]))

    def call(self, x):
        return x + self.shift


def test_building_leaves_the_callers_generators_alone_and_draws_the_same_constants_everywhere():
    def draws(interruption):
        keras.utils.set_random_seed(3)
        first = Drawing().shift
        interruption()
        return first, Drawing().shift

    try:
        assert draws(lambda: network_of(Drawing)) == draws(lambda: None)
        assert len({float(network_of(Drawing)[1]({}, tf.zeros([1, 2]))[0, 0]) for _ in range(2)}) == 1
    finally:
        tf.random.set_seed(None)


class AlwaysNoisy(keras.layers.Layer):
    def __init__(self, own_generator):
        super().__init__()
        self.generator = keras.random.SeedGenerator(1) if own_generator else None

    def call(self, x):
        return x + keras.random.normal(tf.shape(x), seed=self.generator)


class Dropping(tf.Module):
    def __call__(self, x, training):
        return tf.nn.dropout(x, 0.5) if training else x


NOISY = {
    "dropout": (lambda: keras.layers.Dropout(0.5), True),
    "stateful op": (Dropping, True),
    "noise while acting": (lambda: AlwaysNoisy(True), False),
    "unseeded noise": (lambda: AlwaysNoisy(False), False),
}


@pytest.mark.parametrize("kind", NOISY)
def test_noise_is_fresh_in_every_pass_and_follows_the_seed(kind):
    build, training = NOISY[kind]

    def passes(seed):
        network, torso = network_of(build, shape=(64,))
        compiler = Compiler(network, "auto", np.random.default_rng(seed))
        function = compiler.function(lambda x: torso({}, x, effects=SideEffects() if training else None))
        return [function(tf.ones([1, 64])).numpy().tolist() for _ in range(2)]

    first = passes(1)
    assert first[0] != first[1] and first == passes(1) != passes(2)


class Pair(keras.layers.Layer):
    def __init__(self, frozen):
        super().__init__()
        self.a, self.b = (self.add_weight((2,), "ones", name=name, trainable=name != frozen) for name in "ab")

    def call(self, x):
        return self.a * x + self.b


class PairModule(tf.Module):
    def __init__(self, frozen):
        self.a, self.b = (tf.Variable(tf.ones(2), name=name, trainable=name != frozen) for name in "ab")

    def __call__(self, x):
        return self.a * x + self.b


@pytest.mark.parametrize("kind", [Pair, PairModule])
@pytest.mark.parametrize("frozen", [None, "a", "b"])
def test_freezing_a_variable_renames_none(kind, frozen):
    network, torso = network_of(lambda: kind(frozen))
    assert list(network.weights) == ["torso/0_a", "torso/1_b"]
    assert [name[-1] for name in network.untrained] == list(frozen or "")
    assert torso({"torso/0_a": tf.fill([2], 2.0), "torso/1_b": tf.ones(2)}, X[:1]).numpy().tolist() == [[3, 5]]


def test_xla_is_kept_from_convolutions_and_from_what_it_cannot_compile():
    def in_python():
        return keras.layers.Lambda(lambda x: tf.reshape(tf.numpy_function(np.sin, [x], tf.float32), [-1, 2]))

    models = [(normalised, (2,)), (lambda: keras.layers.Conv2D(1, 2), (4, 4, 1)), (in_python, (2,))]
    assert [Compiler(network_of(*model)[0], "auto").xla for model in models] == [True, False, False]


def borrowing():
    outside = tf.Variable(1.0, name="outside")
    return keras.layers.Lambda(lambda x: x * outside)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: None, "must return a Keras model or a callable tf.Module"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: keras.Sequential([keras.Input((5,)), keras.layers.Dense(1)]), "ValueError"),
        (lambda: keras.layers.Lambda(lambda x: [x, x]), "one tensor with a row for each observation"),
        (borrowing, "outside:0 is not the model's own"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(build, message):
    with pytest.raises(UserError, match=f"--network=mine: .*{message}"):
        network_of(build)
