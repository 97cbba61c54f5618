"""A worker's network: actions for its actors, and the updates of its copy of the weights."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfdist.cluster.replica import Replica
from tfdist.nn.compiler import Compiler, fused
from tfdist.nn.layout import Params
from tfdist.nn.optimizers import clip_by_norm
from tfdist.rl.distributions import restrict, softmax
from tfdist.unreal import losses
from tfdist.unreal.batch import Batch
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.network import UNITS, UnrealNetwork

Rows = list[tuple[np.ndarray, ...]]


class Learner:
    """Chooses actions for several actors at once, and applies their gradients to the worker's replica."""

    def __init__(self, config: UnrealConfig, replica: Replica) -> None:
        self._config, self._replica = config, replica
        self._network = UnrealNetwork.of(config)
        compiler = Compiler(self._network, config.kernels)
        self._step = compiler.predictor(self._network.step, replica.snapshot)
        self._compiled_gradient = compiler.on_arrays(self._gradient)
        self._compiled_apply = compiler.on_arrays(self._apply)

    def synchronise(self) -> None:
        """Takes up what the replica has pulled."""
        self._step.refresh()

    def act(self, inputs: Rows, allowed: np.ndarray | None = None) -> Rows:
        """The probabilities, value, c and h for each of `Experience.inputs`."""
        logits, *others = self._step(*map(np.array, zip(*inputs, strict=True)))
        return list(zip(softmax(restrict(logits, allowed)), *others, strict=True))

    def gradient(self, batch: Batch, step: int) -> tuple[np.ndarray, Mapping[str, float]]:
        """The gradient of the loss at the global `step`, packed; and the loss's terms."""
        gamma, entropy_beta = np.float32(self._config.discount(step)), np.float32(self._config.entropy_weight(step))
        gradient, terms = self._compiled_gradient(batch.frames(), batch.without_frames(), gamma, entropy_beta)
        return gradient, {name: float(term) for name, term in terms.items()}

    def apply(self, gradient: np.ndarray, learning_rate: float) -> float:
        """Clips the gradient and steps the replica. Returns the norm before clipping."""
        self._step.refresh()
        return float(self._compiled_apply(gradient, np.float32(learning_rate)))

    def _gradient(self, frames: tf.Tensor, batch: Batch, *schedule: tf.Tensor) -> tuple[tf.Tensor, Params]:
        params = self._replica.params()
        with tf.GradientTape() as tape:
            tape.watch(params)
            outputs = heads(self._network, params, frames, batch, self._config.corrected)
        terms, d_outputs = self._loss(outputs, batch, *schedule)
        return self._replica.layout.pack(tape.gradient(outputs, params, d_outputs)), terms

    @fused
    def _loss(self, outputs: Params, batch: Batch, gamma: float, entropy_beta: float) -> tuple[Params, Params]:
        """The terms, and the gradient of their sum by the network's outputs. XLA makes one pass of their many ops."""
        config, terms = self._config, {}
        with tf.GradientTape() as tape:
            tape.watch(outputs)
            logits, values = outputs["policy"], outputs["value"]
            terms["policy"], terms["value"] = losses.a3c(logits, values, batch.rollout, gamma, entropy_beta)
            if batch.pixel_control:
                loss = losses.pixel_control(outputs["pc"], batch.pixel_control, config.gamma_pc)
                terms["pc"] = config.pixel_change_lambda * loss
            if batch.value_replay:
                terms["vr"] = losses.value_replay(outputs["vr"], batch.value_replay, gamma)
            if batch.reward_prediction:
                terms["rp"] = losses.reward_prediction(outputs["rp"], batch.reward_prediction.label)
            total = tf.add_n(list(terms.values()))
        return terms, tape.gradient(total, outputs)

    @fused
    def _apply(self, gradient: tf.Tensor, learning_rate: tf.Tensor) -> tf.Tensor:
        clipped, norm = clip_by_norm(gradient, self._config.grad_norm_clip)
        self._replica.apply(clipped, learning_rate)
        return norm


def heads(network: UnrealNetwork, params: Params, frames: tf.Tensor, batch: Batch, corrected: bool) -> Params:
    """What the losses need of the network: for each sequence, its n steps and then its bootstrap.

    All tasks pass through the shared layers together, since a few large products are faster than many small ones.
    """
    sequences = batch.sequences()
    features = network.features(params, frames)
    action_reward = tf.concat([sequence.action_reward for sequence in sequences.values()], axis=0)
    features, rp_features = tf.split(features, [action_reward.shape[0], -1])
    inputs = network.lstm_inputs(params, features, action_reward)
    inputs = tf.transpose(tf.reshape(inputs, [len(sequences), -1, inputs.shape[1]]), [1, 0, 2])
    c0, h0 = (tf.pad(part[None], [[0, len(sequences) - 1], [0, 0]]) for part in batch.state)  # Replays start from 0.
    _, h = network.lstm(params, inputs, c0, h0)

    # One-hot, because with an index XLA would compile the update again for every length.
    at_end = tf.one_hot([sequence.length for sequence in sequences.values()], h.shape[0], axis=0)[..., None]
    bootstrap = tf.reduce_sum(at_end * h, axis=0, keepdims=True)
    if not corrected:  # The original shows the LSTM a replay's last frame alone, as if an episode began there.
        zeros = tf.zeros([len(sequences), UNITS])
        _, alone = network.lstm(params, tf.reduce_sum(at_end * inputs, axis=0, keepdims=True), zeros, zeros)
        bootstrap = tf.concat([bootstrap[:, :1], alone[:, 1:]], axis=1)
    h = dict(zip(sequences, tf.unstack(tf.concat([h[:-1], tf.stop_gradient(bootstrap)], 0), axis=1), strict=True))

    outputs = {"policy": network.policy(params, h["base"]), "value": network.value(params, h["base"])[:, 0]}
    if batch.pixel_control:
        outputs["pc"] = network.pixel_q(params, h["pc"])
    if batch.value_replay:
        outputs["vr"] = network.value(params, h["vr"])[:, 0]
    if batch.reward_prediction:
        outputs["rp"] = network.reward_logits(params, rp_features)
    return outputs
