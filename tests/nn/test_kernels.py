"""Every CPU kernel against its layer's definition and TensorFlow's gradient of that."""

import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tfdist.nn import cpu, init
from tfdist.nn.compiler import Compiler
from tfdist.nn.cpu.layers import _tanh
from tfdist.nn.layers import LSTM, Conv2D, Conv2DTranspose, Dense, LayerNormReLU
from tfdist.nn.network import Network, Sequential, Weight

needs_bfloat16 = pytest.mark.skipif(not cpu.HAS_BFLOAT16, reason="the processor lacks AVX512-BF16")
DRAWN = {"kernel": init.he(1), "bias": init.normal(0.3)}
# Each is a layer and the shapes of its inputs.
CASES = {
    "dense": (Dense("a", 400, 300, **DRAWN), [(3, 400)]),
    "dense relu on images": (Dense("a", 400, 300, "relu", **DRAWN), [(7, 5, 5, 16)]),
    "dense tanh on one row": (Dense("a", 400, 300, "tanh", **DRAWN), [(1, 400)]),
    "dense on a worker's few rows": (Dense("a", 400, 304, "relu", **DRAWN), [(11, 400)]),
    "conv": (Conv2D("a", (11, 9, 5), 32, 3, 2, **DRAWN), [(4, 11, 9, 5)]),
    "conv relu, padded": (Conv2D("a", (8, 7, 3), 16, 3, 2, "relu", padding="SAME", **DRAWN), [(14, 8, 7, 3)]),
    "transposed conv": (Conv2DTranspose("a", (3, 5, 16), 3, 4, 2, "relu", **DRAWN), [(4, 3, 5, 16)]),
    "layer norm": (LayerNormReLU("a", (5, 3, 7)), [(4, 5, 3, 7)]),
    "lstm": (LSTM("a", 5, 8, **DRAWN), [(6, 3, 5), (3, 8), (3, 8)]),
}
CASES["layer norm"][0].weights = {name: Weight((5, 3, 7), init.normal(1)) for name in ("gamma", "beta")}


def network_of(*layers):
    network = Network()
    for layer in layers:
        network.add(layer)
    return network


def outputs_and_gradients(network, function, inputs, kernels):
    """Also whether the graph called any kernel."""

    def differentiate(params, *inputs):
        sources = [params, [x for x in inputs if x.dtype.is_floating]]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = tf.nest.flatten(function(params, *inputs))
            loss = tf.add_n([tf.reduce_sum(tf.sin(output)) for output in outputs])
        return outputs, tape.gradient(loss, sources, unconnected_gradients="zero")

    compiler = Compiler(network, kernels)
    compiler.xla = False
    params = network.initial_weights(np.random.default_rng(1))
    traced = compiler.function(differentiate).get_concrete_function(params, *map(tf.constant, inputs))
    called = any(op.type == "PyFuncStateless" for op in traced.graph.get_operations())
    return tf.nest.flatten(traced(tf.nest.map_structure(tf.constant, params), *map(tf.constant, inputs))), called


def assert_same_as_tensorflow(network, function, inputs, has_kernel=True):
    actual, called = outputs_and_gradients(network, function, inputs, "auto")
    expected, called_when_off = outputs_and_gradients(network, function, inputs, "tensorflow")
    assert (called, called_when_off) == (has_kernel, False)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4, rtol=1e-4)
    return expected


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def test_every_kernel_has_a_case():
    assert {type(layer) for layer, _ in CASES.values()} == set(cpu.KERNELS)


@pytest.mark.parametrize("case", CASES)
def test_a_layer_used_twice(case):
    layer, shapes = CASES[case]
    network, inputs = network_of(layer), draw(*shapes)

    def twice(params, x, *state):
        return layer(params, x, *state), layer(params, 1 - 2 * x, *state)

    expected = assert_same_as_tensorflow(network, twice, inputs)
    weights = network.initial_weights(np.random.default_rng(1))
    acted = Compiler(network, "auto").predictor(layer, lambda: weights)(*inputs)
    for ours, theirs in zip(tf.nest.flatten(acted), expected, strict=False):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_pixels_through_a_stack_of_layers(dtype):
    first = Conv2D("first", (20, 24, 4), 16, 8, 4, "relu", pixels=True, **DRAWN)
    odd = Conv2D("odd", first.output_shape, 5, 2, 1, "relu", **DRAWN)
    head = Dense("head", math.prod(odd.output_shape), 3, **DRAWN)
    network = network_of(first, odd, head)
    images = np.random.default_rng(0).integers(256, size=(5, 20, 24, 4)).astype(dtype)

    def forward(params, images):
        return head(params, odd(params, first(params, images)))

    expected = assert_same_as_tensorflow(network, forward, [images])
    weights = network.initial_weights(np.random.default_rng(1))
    for kernels in ("auto", "tensorflow"):
        acted = Compiler(network, kernels).predictor(forward, lambda: weights)(images)
        np.testing.assert_allclose(acted, expected[0], atol=1e-5)


@pytest.mark.parametrize(
    "layer",
    [
        Conv2D("a", (6, 6, 3), 24, 3, 1, **DRAWN),
        Conv2D("a", (6, 6, 3), 16, 3, 1, "tanh", **DRAWN),
        Conv2DTranspose("a", (6, 6, 3), 16, 3, 1, **DRAWN),
    ],
)
def test_what_a_kernel_cannot_take_is_left_to_tensorflow(layer):
    assert_same_as_tensorflow(network_of(layer), layer, draw((2, 6, 6, 3)), has_kernel=False)


def rounded(array):
    return tf.cast(tf.cast(array, tf.bfloat16), tf.float32).numpy()


@pytest.mark.parametrize("bfloat16", [False, pytest.param(True, marks=needs_bfloat16)])
@settings(max_examples=40)
@given(
    count=st.integers(1, 14),
    size=st.integers(1, 6),
    margins=st.tuples(st.integers(0, 6), st.integers(0, 15)),
    channels=st.integers(1, 20),
    filters=st.sampled_from([16, 32, 48]),
    stride=st.integers(1, 4),
    padding=st.sampled_from(["VALID", "SAME"]),
)
def test_convolutions_of_any_shape(bfloat16, count, size, margins, channels, filters, stride, padding):
    """In bfloat16 the products are those of the factors as TensorFlow rounds them, where channels can be paired."""
    shape = (size + margins[0], size + margins[1], channels)
    layer = Conv2D("a", shape, filters, size, stride, padding=padding, **DRAWN)
    *arguments, d_outputs = draw((count, *shape), *network_of(layer).shapes.values(), (count, *layer.output_shape))
    factor = rounded if bfloat16 and channels % 2 == 0 else np.asarray
    tensors = list(map(tf.constant, [*map(factor, arguments[:2]), arguments[2]]))
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        outputs = layer.forward(*tensors)
    expected = [outputs, *tape.gradient(outputs, tensors[:2], tf.constant(factor(d_outputs))), d_outputs.sum((0, 1, 2))]
    kernel = cpu.Conv2DKernel(layer, bfloat16)
    actual = kernel.forward(*arguments)
    actual += kernel.backward(*arguments, *actual, d_outputs)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


def image_network():
    """It has no ReLU, at which a rounding could switch a unit's whole gradient on or off."""
    first = Conv2D("first", (20, 24, 4), 16, 8, 4, pixels=True, **DRAWN)
    wider = Conv2DTranspose("wider", first.output_shape, 6, 4, 2, **DRAWN)
    head = Dense("head", math.prod(wider.output_shape), 160, **DRAWN)
    return Sequential(first, wider, head), np.random.default_rng(0).integers(256, size=(33, 20, 24, 4), dtype=np.uint8)


@needs_bfloat16
def test_bfloat16_learns_from_nearly_the_same_gradients():
    network, images = image_network()
    rough, exact = (outputs_and_gradients(network, network, [images], kernels)[0] for kernels in ("bfloat16", "auto"))
    for ours, theirs in zip(rough, exact, strict=True):
        assert 1e-4 < np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) < 3e-2


@needs_bfloat16
@pytest.mark.parametrize("case", ["conv", "dense"])
def test_bfloat16_passes_a_nan_on(case):
    layer = Conv2D("a", (5, 5, 16), 16, 5, 1, **DRAWN) if case == "conv" else Dense("a", 400, 300, **DRAWN)
    (images,) = draw((32, 5, 5, 16))
    images[1, 2, 3, 4] = np.nan
    outputs = outputs_and_gradients(network_of(layer), layer, [images], "bfloat16")[0][0].numpy()
    assert np.isnan(outputs[1]).all() and np.isfinite(np.delete(outputs, 1, axis=0)).all()


@pytest.mark.parametrize("through_a_graph", [False, True])
def test_a_policy_acts_in_float32_whatever_it_learns_in(through_a_graph):
    network, images = image_network()
    if through_a_graph:
        network.add(type("WithoutKernel", (Dense,), {})("last", 160, 3, **DRAWN))
    weights = network.initial_weights(1)
    acted = [Compiler(network, kernels).predictor(network, lambda: weights)(images) for kernels in ("bfloat16", "auto")]
    np.testing.assert_array_equal(*acted)


def test_a_processor_without_bfloat16_learns_in_float32_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "HAS_BFLOAT16", False)
    network, images = image_network()
    asked, exact = (outputs_and_gradients(network, network, [images], kernels)[0] for kernels in ("bfloat16", "auto"))
    for ours, theirs in zip(asked, exact, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert capsys.readouterr().err.count("lacks AVX512-BF16") == 1


def test_images_that_would_be_read_out_of_bounds_are_refused():
    layer, _ = CASES["conv"]
    with pytest.raises(ValueError, match="expected images of shape"):
        cpu.Conv2DKernel(layer).forward(*draw((1, 10, 9, 5), (3, 3, 5, 32), (32,)))


def test_lstm_gate_order_and_forget_bias():
    # i = 0.75, g = tanh(1), f = sigmoid(-1 + 1) = 0.5, o = 0.2
    params = {"a/weights": tf.zeros([2, 4]), "a/bias": tf.constant([math.log(3), 1.0, -1.0, -math.log(4)])}
    c, h = LSTM("a", 1, 1, **DRAWN)(params, tf.ones([1, 1, 1]), tf.constant([[2.0]]), tf.ones([1, 1]))
    expected = 2 * 0.5 + 0.75 * math.tanh(1)
    np.testing.assert_allclose([c[0, 0, 0], h[0, 0, 0]], [expected, 0.2 * math.tanh(expected)], rtol=1e-6)


def test_the_lstms_own_tanh_is_exact_to_rounding_and_passes_a_nan_on():
    x = np.float32([*np.linspace(-12, 12, 4001), 1e-20, np.inf, -np.inf, np.nan])
    np.testing.assert_allclose([_tanh(value) for value in x], np.tanh(x), rtol=5e-7)
