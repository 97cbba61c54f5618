"""How the ps takes in the local steps of asynchronous workers."""

import numpy as np
import pytest
import tensorflow as tf

from tfdist.cluster import merge
from tfdist.cluster.groups import Group
from tfdist.cluster.replica import Replica
from tfdist.cluster.shared import SharedGroup
from tfdist.nn.optimizers import Adam, RMSProp


def shared_group(optimizer, start, **options):
    group = Group("net", {"w": np.float32(start)}, optimizer, **options)
    return SharedGroup(group, group.weights | group.optimizer_state(), tf.distribute.get_strategy())


def unit(shared, replica, gradient, steps, rate):
    """Pulls and steps now. Calling the result pushes."""
    pulled = shared.pull(training=True)
    replica.load([vector.numpy() for vector in pulled])
    for _ in range(steps):
        replica.apply(gradient(replica.weights.read_value()), rate)
    changes = [tf.constant(vector) for vector in replica.changes(pulled[0].numpy())]
    return lambda: shared.push(changes, pulled)


def test_only_what_is_not_yet_done_is_added():
    change, moved = tf.constant([2.0, 2, 2, 2, -2, 0]), tf.constant([0.0, -5, 0.5, 3, -1.5, 1])
    assert merge.not_yet_done(change, moved, 1).numpy().tolist() == [2, 2, 1.5, 0, -0.5, 0]
    assert merge.not_yet_done(change, moved, 1.5).numpy().tolist() == [2, 2, 2, 0, -1.5, 0]


def test_the_optimisers_state_counts_every_workers_steps():
    shared = shared_group(Adam(0.5, 0.5), [0], asynchronous=True)
    pushes = [unit(shared, Replica(shared.group), lambda w, g=g: 0 * w + g, 2, 0.0) for g in (4, 2)]
    for push in pushes:
        push()
    state = shared.read_all()
    assert state["w/Adam_1"] == 16 / 16 + 16 / 8 + 4 / 4 + 4 / 2  # As after the gradients 4, 4, 2, 2.
    assert state["net/beta2_power"] == 0.5**5


@pytest.mark.parametrize("asynchronous", [True, False])
def test_sixteen_workers_settle_where_their_sum_swings_ever_wider(asynchronous):
    shared = shared_group(RMSProp(1, 0, 0), [1], asynchronous=asynchronous)  # Plain gradient descent, on w^2 / 2.
    replica, pushes, sizes = Replica(shared.group, 16), [], []
    for _ in range(16 * 8):
        pushes.append(unit(shared, replica, lambda w: w, 1, 0.3))
        if len(pushes) == 16:
            pushes.pop(0)()
            sizes.append(abs(shared.read()["w"].item()))
    assert max(sizes[-32:]) < 0.1 if asynchronous else max(sizes[-32:]) > 10
