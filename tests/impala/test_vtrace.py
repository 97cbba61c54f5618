"""V-trace on numbers worked by hand."""

import numpy as np
import pytest
import tensorflow as tf

from tfdist.rl import losses


def vtrace(r_t, v_t, v_tp1, ratios, ends, gamma=0.5, decay=1.0):
    r_t, v_t, v_tp1, ratios = (tf.constant(x, tf.float32)[:, None] for x in (r_t, v_t, v_tp1, ratios))
    results = losses.vtrace(r_t, v_t, v_tp1, tf.math.log(ratios), gamma, decay, tf.constant(ends, tf.bool)[:, None])
    return [x.numpy()[:, 0] for x in results]


# The second step terminates. The fourth meets a time limit, in a state worth 8. The last leads to one worth 4.
STEPS = {"r_t": [1, 2, 3, 4, 5, 6], "v_t": [2, 4, 2, 6, 2, 4], "v_tp1": [4, 0, 6, 8, 4, 4]}
ENDS = [False, True, False, True, False, False]


def test_by_hand_with_an_ending_and_a_time_limit():
    targets, advantages = vtrace(**STEPS, ratios=[0.5, 0.25, 3, 0.5, 0.25, 2], ends=ENDS)
    # The one-step errors are 1, -2, 4, 2, 5 and 4, and the ratios above 1 count as 1.
    assert advantages == pytest.approx([1 + 0.5 * 0.25 * -2, -2, 4 + 0.5 * 0.5 * 2, 2, 5 + 0.5 * 4, 4])
    assert targets == pytest.approx([2 + 0.5 * 0.75, 4 - 0.25 * 2, 2 + 4.5, 6 + 0.5 * 2, 2 + 0.25 * 7, 4 + 4])


def test_on_policy_the_targets_are_the_n_step_returns():
    targets, _ = vtrace(**STEPS, ratios=[1] * 6, ends=ENDS)
    assert targets == pytest.approx([1 + 2 / 2, 2, 3 + 4 / 2 + 8 / 4, 4 + 8 / 2, 5 + 6 / 2 + 4 / 4, 6 + 4 / 2])


def test_on_policy_the_advantages_are_the_generalised_ones():
    _, advantages = vtrace(**STEPS, ratios=[1] * 6, ends=ENDS, decay=0.8)
    r_t, v_t, v_tp1, ends = (np.array(x)[:, None] for x in (*STEPS.values(), ENDS))
    assert advantages == pytest.approx(losses.generalised_advantages(r_t, v_t, v_tp1, 0.5, 0.8, ends)[:, 0])
