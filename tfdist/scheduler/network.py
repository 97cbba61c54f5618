"""The general cluster's policy network. `policy.bid` is its compiled copy."""

import tensorflow as tf

from tfdist.nn import init
from tfdist.nn.layers import Dense
from tfdist.nn.layout import Params
from tfdist.nn.network import Network
from tfdist.scheduler.policy import BID_SCALES, BLIND_FEATURES, FEATURES, MAX_OUTPUT

POLICY = "policy_net"


class JobNetwork(Network):
    """Reads each job by itself, so it fits any number of them. The head sees the features beside the hidden layer.

    Attributes:
        features: The names of its inputs.
    """

    def __init__(self, blind: bool, units: int) -> None:
        super().__init__()
        self.features = BLIND_FEATURES if blind else FEATURES
        inputs = len(self.features)
        self.hidden = self.add(Dense(f"{POLICY}/job_hidden", inputs, units, "relu", kernel=init.he(1.0)))
        self.head = self.add(Dense(f"{POLICY}/job_bids", inputs + units, len(BID_SCALES), kernel=init.zeros))

    def log_bids(self, params: Params, features: tf.Tensor) -> tf.Tensor:
        """From [jobs, features] to the logarithms of [jobs, 3] bids for `elastic.allocate_bids`."""
        outputs = self.head(params, tf.concat([features, self.hidden(params, features)], axis=1))
        return tf.clip_by_value(outputs, -MAX_OUTPUT, MAX_OUTPUT) * BID_SCALES
