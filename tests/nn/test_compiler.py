"""How many threads run a compiled function, and that loops survive the choice."""

import contextlib
import threading

import numpy as np
import pytest
import tensorflow as tf

from tfdist.nn.compiler import Compiler
from tfdist.nn.network import Network, Sequential
from tfdist.nn.torso import Torso

ROWS = tf.TensorSpec([None, 2])


@pytest.fixture
def cores(monkeypatch):
    """TensorFlow's pools cannot be sized again in a process, so only the answer about them changes."""
    return lambda count: monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: count)


@pytest.mark.parametrize("count", [1, 2])
def test_only_a_worker_with_one_core_runs_a_batchs_ops_in_turn(cores, count):
    def meets_the_other(_):
        with contextlib.suppress(threading.BrokenBarrierError):
            barrier.wait()
        return not barrier.broken

    def sums_and_meetings(x):
        return tf.scan(tf.add, x), [
            tf.numpy_function(meets_the_other, [x + i], tf.bool, stateful=False) for i in (1, 2)
        ]

    cores(count)
    function = Compiler(Network()).on_batches(sums_and_meetings, [ROWS])
    for rows, at_once in [(2, True), (3, False), (4, True)]:
        in_turn = count == 1 and not at_once
        barrier = threading.Barrier(2, timeout=0.3 if in_turn else 30)
        sums, met = function(tf.ones([rows, 2]), at_once=at_once)
        assert sums.numpy()[-1].tolist() == [rows, rows]
        assert all(met) != in_turn


@tf.function(input_signature=[ROWS], autograph=False)
def doubled_for_each_row(x):
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], lambda i, y: (i + 1, 2 * y), (0, x))[1]


class Looping(tf.Module):
    """Its convolution keeps it from XLA, and its helper is traced once, for whoever calls it first."""

    def __call__(self, x):
        return doubled_for_each_row(tf.nn.conv1d(x[:, None], tf.eye(2)[None], 1, "SAME")[:, 0])


def test_a_torso_may_have_a_loop_that_was_traced_elsewhere(cores):
    cores(1)
    network = Sequential(Torso("torso", Looping, ROWS, 0, "--network=mine"))
    compiler, x = Compiler(network), np.ones((3, 2), np.float32)
    np.testing.assert_array_equal(compiler.on_arrays(lambda x: network({}, x))(x), 8 * x)
    np.testing.assert_array_equal(compiler.on_batches(lambda x: network({}, x), [ROWS])(tf.constant(x)), 8 * x)
