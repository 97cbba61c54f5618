"""The general cluster's policy: what it sees, its network, and the compiled decision loop with a copy of that network.

Whenever a job has arrived or ended, the network bids for each active job, and a fixed allocator turns the bids into
counts of GPUs. An episode has hundreds of such decisions and takes milliseconds, so TensorFlow has no part in it.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.jit import compiled, inner
from tfdist.nn import init
from tfdist.nn.layers import Dense
from tfdist.nn.layout import Arrays, Params
from tfdist.nn.network import Network
from tfdist.scheduler.simulator.cluster import GpuCluster, active_jobs, over, rate, step_to_event
from tfdist.scheduler.simulator.heuristics import allocate_bids, work_left

BLIND_FEATURES = ("work", "service", "running", "shorter_jobs", "longer_jobs", "active_jobs", "arrivals")
FEATURES = (*BLIND_FEATURES, "backlog", "top_speedup", "fastest_count", "held")

# A bid has three parts, which `allocate_bids` explains: a weight, a power and keep. Each is exp(scale * output). The
# allocation is far more sensitive to the last two, so their scales are smaller.
BID_SCALES = (1.0, 0.25, 0.25)
# Outputs are clipped to this size, so that no job's value rounds to 0, and every workload therefore ends.
MAX_OUTPUT = 8.0
_HOUR = 3600.0


class BidWeights(NamedTuple):
    """A `JobNetwork`'s weights, in its order."""

    hidden_kernel: np.ndarray
    hidden_bias: np.ndarray
    head_kernel: np.ndarray
    head_bias: np.ndarray


@compiled
def observe(cluster: GpuCluster, works: np.ndarray, known: bool) -> np.ndarray:
    """[active job, feature] `FEATURES`, or unless `known` `BLIND_FEATURES`. Each is roughly centred and of size 1."""
    active, rules = active_jobs(cluster), cluster.rules
    hour_ago, first = cluster.now.round * rules.round_seconds - _HOUR, cluster.now.admitted
    while first > 0 and cluster.jobs[first - 1].submit_time > hour_ago:
        first -= 1
    crowding = math.log(8 * len(active) / rules.capacity)
    arrivals = math.log1p(cluster.now.admitted - first) - 2.5
    backlog = math.log(works.sum() / rules.capacity / _HOUR + 0.01) / 2

    features = np.empty((len(active), len(FEATURES) if known else len(BLIND_FEATURES)), np.float32)
    for rank, row in enumerate(np.argsort(works, kind="mergesort")):
        job, seen = cluster.jobs[active[row]], features[row]
        seen[0] = math.log(works[row] / _HOUR) / 2
        seen[1] = math.log((job.service + 600) / _HOUR) / 2
        seen[2] = job.held > 0
        seen[3] = math.log(1 + rank) - 1.5
        seen[4] = math.log(len(active) - rank) - 1.5
        seen[5] = crowding
        seen[6] = arrivals
        if known:
            seen[7] = backlog
            seen[8] = math.log(rate(cluster, job, job.fastest) / job.unit_rate) - 2
            seen[9] = math.log(job.fastest) - 2.5
            seen[10] = math.log1p(job.held) - 1
    return features


@compiled
def bid(policy: BidWeights, features: np.ndarray) -> np.ndarray:
    """The bids [job, 3]. This is the compiled copy of `JobNetwork.log_bids`, followed by exp."""
    inputs, bids = features.shape[1], np.empty((len(features), len(BID_SCALES)))
    units = np.empty(len(policy.head_kernel), np.float32)
    for row in range(len(features)):
        for i in range(inputs):
            units[i] = features[row, i]
        for i in range(len(policy.hidden_bias)):
            units[inputs + i] = max(_unit(units, policy.hidden_kernel, policy.hidden_bias, i), 0)
        for i, scale in enumerate(BID_SCALES):
            output = _unit(units, policy.head_kernel, policy.head_bias, i)
            bids[row, i] = math.exp(scale * min(max(output, -MAX_OUTPUT), MAX_OUTPUT))
    return bids


@inner
def _unit(inputs: np.ndarray, kernel: np.ndarray, bias: np.ndarray, column: int) -> float:
    total = bias[column]
    for i in range(len(kernel)):
        total += inputs[i] * kernel[i, column]
    return total


@compiled
def decide(policy: BidWeights, cluster: GpuCluster) -> np.ndarray:
    """The active jobs' counts."""
    known = len(policy.hidden_kernel) == len(FEATURES)
    works = work_left(cluster, known)
    return allocate_bids(cluster, works, bid(policy, observe(cluster, works, known)))


@compiled
def play(policy: BidWeights, cluster: GpuCluster) -> None:
    """Runs a cluster to its end."""
    while not over(cluster):
        step_to_event(cluster, decide(policy, cluster))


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
        """From [jobs, features] to the logarithms of [jobs, 3] bids for `allocate_bids`."""
        outputs = self.head(params, tf.concat([features, self.hidden(params, features)], axis=1))
        return tf.clip_by_value(outputs, -MAX_OUTPUT, MAX_OUTPUT) * BID_SCALES

    def scheduler(self, weights: Arrays) -> Callable[[GpuCluster], np.ndarray]:
        """The compiled policy with these weights."""
        return functools.partial(decide, BidWeights(*(np.array(weights[name], np.float32) for name in self.shapes)))
