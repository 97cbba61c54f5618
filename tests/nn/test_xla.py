"""Equal tracings share one compiled program, and nothing else does."""

import gc
import weakref

import pytest
import tensorflow as tf

import tfdist
from tfdist.nn import xla
from tfdist.nn.layers import Conv2D, Dense
from tfdist.nn.xla import Fused


def adder(step, name="total"):
    """A program with a loop and a nested program, both of which TensorFlow names by serial numbers."""
    total = tf.Variable(0.0)
    inner = Fused(lambda x: x * step)

    def add(x):
        total.assign_add(tf.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, y + inner(x)), (0, 0.0))[1])
        return {name: total.read_value()}

    return Fused(add).get_concrete_function(tf.TensorSpec([])), total


def test_equal_tracings_share_a_program_and_keep_their_own_variables():
    (first, ours), (second, theirs) = adder(2.0), adder(2.0)
    assert first.name == second.name
    first(tf.constant(1.0))
    tf.function(lambda: second(tf.constant(10.0)))()
    assert (float(ours), float(theirs)) == (6.0, 60.0)


def test_another_constant_deep_inside_or_another_name_of_a_result_is_another_program():
    programs = [adder(2.0), adder(3.0), adder(2.0, "sum")]
    results = [{name: float(x) for name, x in program(tf.constant(1.0)).items()} for program, _ in programs]
    assert results == [{"total": 6.0}, {"total": 9.0}, {"sum": 6.0}]


def test_the_order_of_operands_tells_programs_apart():
    a, b = tf.constant(5.0), tf.constant(3.0)
    assert [float(Fused(function)(a, b)) for function in (lambda x, y: x - y, lambda x, y: y - x)] == [2.0, -2.0]


def test_a_program_outlives_the_variables_that_it_was_first_traced_with():
    program, total = adder(7.0)
    handle = weakref.ref(total.handle)
    del program, total
    gc.collect()
    assert handle() is None
    assert float(adder(7.0)[0](tf.constant(1.0))["total"]) == 21.0


@pytest.mark.parametrize(
    ("trainer", "settings"),
    [
        ("impala", {"preset": "cartpole", "total_steps": 160}),
        ("unreal", {"preset": "maze", "max_time_step": 40, "experience_history_size": 30}),
    ],
)
def test_a_second_call_of_learn_compiles_nothing_and_leaves_no_network_behind(trainer, settings, tmp_path):
    def layers():
        gc.collect()
        gc.collect()  # A graph's Python functions go only after the graph has.
        return sum(type(thing) in (Conv2D, Dense) for thing in gc.get_objects())

    def programs_after_learning(seed):
        tfdist.learn(trainer, num_workers=0, num_threads=2, seed=seed, run_dir=tmp_path / str(seed), **settings)
        return len(xla._programs)

    before = layers()
    assert programs_after_learning(1) == programs_after_learning(2)
    assert layers() <= before
