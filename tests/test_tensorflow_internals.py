"""The contract with each of TensorFlow's private names. Run these first on a new release of TensorFlow."""

import gc
import sys
import weakref

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import Process
from tfdist import UserError
from tfdist import tensorflow_internals as internals
from tfdist.training.hooks import tf1

# Each of these holds only once in a process's life, so they share one fresh interpreter.
FRESH = """
import os, socket, sys
from tfdist import TfdistError, tensorflow_internals as internals

internals.import_without_keras()
import grpc, numpy as np, tensorflow as tf
print("without Keras:", "keras" not in sys.modules)

kept = internals.register_first_py_func(lambda: np.uint8(7))
untouched = not internals.has_started()
(reply,) = tf.raw_ops.PyFunc(input=[], token=internals.FIRST_PY_FUNC, Tout=[tf.uint8])
print("first token:", int(reply) == 7)
print("started by an op:", untouched and internals.has_started())
try:
    internals.register_first_py_func(lambda: np.uint8(8))
except TfdistError as error:
    print("second token refused:", "was traced before" in str(error))

from tfdist.cluster import firewall, network
from tfdist.cluster.network import Task
task = Task("ps", 0, "127.0.0.1", *network.free_ports(1))
with firewall.Firewall(task, []).around():  # It has the port open while the server starts.
    server = tf.distribute.Server(tf.train.ClusterSpec({"ps": [task.address]}), "ps", 0)
print("shared port:", network.takes_calls(task))
channel = grpc.insecure_channel(task.address, [("grpc.enable_http_proxy", 0)])
internals.replace_eager_servers(lambda *_, **__: sys.exit("eager servers: True"))
try:
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"ps": [task.address]}))
except SystemExit as replaced:
    print(replaced)
print("status:", b"/job:ps" in channel.unary_unary(internals.GET_STATUS)(b"", timeout=60), flush=True)
os._exit(0)
"""


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    with Process([sys.executable, "-c", FRESH], tmp_path_factory.mktemp("fresh") / "log") as process:
        process.wait()
    return process.output


@pytest.mark.parametrize(
    "contract",
    [
        "without Keras",
        "first token",
        "started by an op",
        "second token refused",
        "shared port",
        "status",
        "eager servers",
    ],
)
def test_in_a_fresh_process(fresh, contract):
    assert f"{contract}: True" in fresh


def test_the_global_generator_goes_on_where_it_was():
    def draw():
        return float(tf.random.stateless_uniform([], tf.compat.v1.random.get_seed(None)))

    with internals.restoring_generator():
        tf.random.set_seed(1)
        expected = [draw(), draw()]
        tf.random.set_seed(1)
        first = draw()
        with internals.restoring_generator():
            tf.random.set_seed(2)
            draw()
        assert [first, draw()] == expected and first != expected[1]


def test_keras_draws_from_the_generator_that_it_is_lent():
    random = tf.keras.random
    with internals.as_keras_generator(lent := random.SeedGenerator(5)):
        drawn = random.normal([3])
    np.testing.assert_array_equal(drawn, random.normal([3], seed=random.SeedGenerator(5)))
    state = lent.state.numpy()
    random.normal([3])
    np.testing.assert_array_equal(lent.state.numpy(), state)


def test_tf1s_hooks_fetch_the_step_from_the_collection():
    with tf.Graph().as_default() as graph:
        tf.compat.v1.train.get_or_create_global_step()
        graph.add_to_collection(internals.step_read_collection(), read := tf.constant(0))
        hook = tf.compat.v1.train.StopAtStepHook(last_step=1)
        hook.begin()
    assert hook.before_run(None).fetches is read


def test_the_hook_of_synchronous_replicas_is_recognised():
    v1 = tf.compat.v1.train
    with tf.Graph().as_default():
        hook = v1.SyncReplicasOptimizer(v1.GradientDescentOptimizer(0.1), 1).make_session_run_hook(is_chief=True)
    with pytest.raises(UserError, match=r"Use session\.wait and session\.apply_gradients"):
        tf1.require_usable([hook])


def test_a_missing_name_is_reported(monkeypatch):
    monkeypatch.delattr(sys.modules["tensorflow.python.eager.context"], "context_safe")
    with pytest.raises(UserError, match=r"unsupported TensorFlow.*context_safe"):
        internals.has_started()


def test_a_custom_gradient_lives_as_long_as_its_graph_and_no_longer():
    class Tripled:
        def __call__(self, gradient):
            return 3 * gradient

    def traced(backward):
        function = tf.function(lambda x: internals.with_gradient(lambda x: (x + 0, backward), x), autograph=False)
        return function.get_concrete_function(tf.TensorSpec([]))

    backward, x = Tripled(), tf.constant(1.0)
    function, alive = traced(backward), weakref.ref(backward)
    del backward
    gc.collect()
    with tf.GradientTape() as tape:  # From outside a graph, TensorFlow finds the gradient by its name.
        tape.watch(x)
        y = function(x)
    assert float(tape.gradient(y, x)) == 3
    del function, tape, y
    gc.collect()
    assert alive() is None
