"""DL2's networks as pure TensorFlow functions. `policy` computes the same for one decision at a time."""

import tensorflow as tf

from tfdist.dl2.architecture import NORM_SCALE, Architecture, Layer
from tfdist.dl2.config import POLICY
from tfdist.nn.layout import Params

# A logit that gives no probability, and is finite so that gradients stay so.
NEVER = -1e9


def logits(network: Architecture, params: Params, states: tf.Tensor) -> tf.Tensor:
    """A policy's [batch, actions] logits for [batch, rows, columns] states."""
    if not network.settings.bidding:
        return _outputs(network, params, states)
    settings = network.settings
    rows, columns = settings.state_shape
    jobs = tf.reshape(tf.transpose(states, [0, 2, 1]), [-1, rows])
    worth = job_values(network, params, jobs)
    bids = (worth[:, :-1] - worth[:, -1:]) / settings.bid_temperature
    bids = tf.where(tf.reduce_any(jobs != 0, axis=1, keepdims=True), bids, NEVER)
    return tf.pad(tf.reshape(bids, [-1, columns * settings.actions_per_job]), [[0, 0], [0, 1]])


def values(network: Architecture, params: Params, states: tf.Tensor) -> tf.Tensor:
    """A critic's [batch] estimates of the reward."""
    return _outputs(network, params, states)[:, 0]


def job_values(network: Architecture, params: Params, jobs: tf.Tensor) -> tf.Tensor:
    """A bidding network on [jobs, rows] columns.

    Returns:
        For each kind of request, the best log speed that the job can reach by way of it; last, its log speed as it is.
    """
    assert network.head is not None
    return _dense(params, network.head, _hidden(network, params, jobs))


def _outputs(network: Architecture, params: Params, states: tf.Tensor) -> tf.Tensor:
    activation = tf.tanh if network.settings.first_layer_tanh else tf.nn.relu
    branches = [
        _normalise(
            params, layer.norm, activation(_dense(params, layer, states[:, :, i] if network.by_job else states[:, i]))
        )
        for i, layer in enumerate(network.branches)
    ]
    if branches:
        inputs = _normalise(params, network.merge_norm, tf.concat(branches, axis=1))
    else:
        inputs = tf.reshape(states, [-1, network.hidden[0].inputs])
    features = _hidden(network, params, inputs)
    if network.shortcuts:
        sources = [*(tf.concat([branch, features], axis=1) for branch in branches), features]
        features = tf.concat([_dense(params, *pair) for pair in zip(network.shortcuts, sources, strict=False)], axis=1)
        if network.scope != POLICY:
            features = _normalise(params, network.shortcut_norm, tf.nn.relu(features))
    return _dense(params, network.head, features) if network.head else features


def _hidden(network: Architecture, params: Params, inputs: tf.Tensor) -> tf.Tensor:
    for layer in network.hidden:
        inputs = _normalise(params, layer.norm, tf.nn.relu(_dense(params, layer, inputs)))
    return inputs


def _dense(params: Params, layer: Layer, inputs: tf.Tensor) -> tf.Tensor:
    return tf.matmul(inputs, params[f"{layer.name}/W"]) + params[f"{layer.name}/b"]


def _normalise(params: Params, name: str | None, inputs: tf.Tensor) -> tf.Tensor:
    return inputs * (params[f"{name}/gamma"] * NORM_SCALE) + params[f"{name}/beta"] if name else inputs
