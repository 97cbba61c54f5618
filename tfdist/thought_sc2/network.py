"""Thought-SC2's network, as a pure function of its weights."""

from typing import NamedTuple

import tensorflow as tf

from tfdist.envs.starcraft.spaces import IMAGE_SHAPE
from tfdist.nn.batch_norm import BatchNorm
from tfdist.nn.layout import Params
from tfdist.thought_sc2 import tower
from tfdist.thought_sc2.architecture import CONTROLLER, OBSERVATIONS, RESNET, VALUE_NET
from tfdist.thought_sc2.config import AgentConfig


class Outputs(NamedTuple):
    """Action probabilities [N, actions], values [N], and in training the new moving statistics by name."""

    probs: tf.Tensor
    values: tf.Tensor
    moved: Params


def forward(params: Params, inputs: Params, config: AgentConfig, *, training: bool = False) -> Outputs:
    """Runs the network on `obs` and, where it has them, `obs_add` and `obs_map`."""
    norm = BatchNorm(params, training)

    def linear(name: str, x: tf.Tensor) -> tf.Tensor:
        return tf.matmul(x, params[f"{name}/weights"]) + params[f"{name}/bias"]

    def hidden(name: str, x: tf.Tensor) -> tf.Tensor:
        x = linear(name, x)
        return tf.nn.relu(norm(f"{name}/batch_norm", x) if f"{name}/batch_norm/beta" in params else x)

    def base(scope: str) -> tf.Tensor:
        return hidden(f"{scope}/DenseLayer2", hidden(f"{scope}/DenseLayer1", inputs["obs"]))

    trunk = base(CONTROLLER)
    if config.ob_space_add:
        added = hidden(f"{CONTROLLER}/DenseLayer3", inputs["obs_add"])
        # Without an image the added inputs count twice.
        image = tower.forward(params, RESNET, inputs["obs_map"], norm) if config.add_image else added
        trunk = trunk + added + image if config.weighted_sum_type == "Add" else 0.95 * trunk + 0.025 * (added + image)
    logits = linear(f"{CONTROLLER}/output", trunk)
    if config.act_space_add:
        logits = tf.concat([logits, linear(f"{CONTROLLER}/output/add_output_layer", trunk)], axis=1)
    if config.use_sep_net:
        values = linear(f"{VALUE_NET}/DenseLayer4", base(VALUE_NET))
    else:
        values = linear(f"{CONTROLLER}/DenseLayer4", trunk)
    return Outputs(tf.nn.softmax(logits), values[:, 0], norm.moved)


def input_specs(config: AgentConfig) -> dict[str, tf.TensorSpec]:
    """The inputs that these settings take."""
    specs = {"obs": tf.TensorSpec([None, OBSERVATIONS])}
    if config.ob_space_add:
        specs["obs_add"] = tf.TensorSpec([None, config.ob_space_add])
    if config.add_image:
        specs["obs_map"] = tf.TensorSpec([None, *IMAGE_SHAPE])
    return specs
