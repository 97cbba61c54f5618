"""What the chief makes of the results that `ClusterCoordinator` hands it."""

import pytest
import tensorflow as tf
from tensorflow.python.distribute.coordinator.values import RemoteValueImpl

from tfdist.cluster.cluster_executor import await_scheduled
from tfdist.errors import DisconnectedError


@pytest.mark.parametrize(("is_scheduled_again", "cause"), [(False, "the ps is gone"), (True, "result was lost")])
def test_a_unit_that_fails_while_its_result_is_fetched_counts_as_a_lost_task(is_scheduled_again, cause):
    class FailsOnTheWay(RemoteValueImpl):
        def _copy_to_local(self):  # TensorFlow's own thread can do this between `get`'s check and its copy.
            self._set_error(tf.errors.UnavailableError(None, None, "the ps is gone"))
            copied = super()._copy_to_local()
            if is_scheduled_again:
                self._set_values(tf.constant(0))
            return copied

    value = FailsOnTheWay(closure=None, type_spec=None)
    value._set_values(tf.constant(0))
    with pytest.raises(DisconnectedError, match=cause):
        await_scheduled(value)
