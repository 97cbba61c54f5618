"""A worker's network. Like each of the original's threads, it acts and takes gradients with one snapshot of weights."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.cluster.replica import Replica
from tfdist.nn.compiling import Compiler, fused
from tfdist.nn.layout import Params
from tfdist.nn.optimizers import clip_by_norm
from tfdist.rl.distributions import softmax
from tfdist.unreal import losses
from tfdist.unreal.batch import Batch
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.network import UNITS, UnrealNetwork

Rows = list[tuple[np.ndarray, ...]]


class Schedule(NamedTuple):
    """The numbers of an update that change as training goes on."""

    learning_rate: float
    gamma: float
    entropy_beta: float


class Learner:
    """Chooses actions for several actors at once, and applies their gradients to the worker's replica."""

    def __init__(self, config: UnrealConfig, replica: Replica) -> None:
        self._config, self._replica = config, replica
        self._network = UnrealNetwork.of(config)
        compiler = Compiler(self._network, config.kernels)
        self._step = compiler.predictor(self._network.step, replica.snapshot)
        self._compiled_update = compiler.on_arrays(self._update)
        self.synchronise()

    def synchronise(self) -> None:
        """Takes the snapshot from the replica."""
        self._snapshot = np.asarray(self._replica.weights.read_value())
        self._step.refresh()

    def act(self, inputs: Rows) -> Rows:
        """The probabilities, value, c and h for each of `Experience.inputs`."""
        logits, *others = self._step(*map(np.array, zip(*inputs, strict=True)))
        return list(zip(softmax(logits), *others, strict=True))

    def update(self, batch: Batch, step: int) -> dict[str, float]:
        """Steps the replica along the gradient at the snapshot. Returns the loss's terms and the `gradient_norm`."""
        config = self._config
        schedule = np.array(
            [config.learning_rate(step), config.discount(step), config.entropy_weight(step)], np.float32
        )
        numbers = self._compiled_update(self._snapshot, batch.frames(), batch.without_frames(), schedule)
        return {name: float(number) for name, number in numbers.items()}

    def _update(self, snapshot: tf.Tensor, frames: tf.Tensor, batch: Batch, numbers: tf.Tensor) -> Params:
        params, schedule = self._replica.layout.unpack(snapshot), Schedule(*tf.unstack(numbers))
        with tf.GradientTape() as tape:
            tape.watch(params)
            terms = self._loss_terms(
                heads(self._network, params, frames, batch, self._config.corrected), batch, schedule
            )
            total = tf.add_n(list(terms.values()))
        return {**terms, "gradient_norm": self._apply(tape.gradient(total, params), schedule.learning_rate)}

    @fused
    def _loss_terms(self, heads: Params, batch: Batch, schedule: Schedule) -> Params:
        config, gamma = self._config, schedule.gamma
        policy, value = losses.a3c(heads["policy"], heads["value"], batch.rollout, gamma, schedule.entropy_beta)
        terms = {"policy": policy, "value": value}
        if batch.pixel_control:
            loss = losses.pixel_control(heads["pc"], batch.pixel_control, config.gamma_pc)
            terms["pc"] = config.pixel_change_lambda * loss
        if batch.value_replay:
            terms["vr"] = losses.value_replay(heads["vr"], batch.value_replay, gamma)
        if batch.reward_prediction:
            terms["rp"] = losses.reward_prediction(heads["rp"], batch.reward_prediction.label)
        return terms

    @fused
    def _apply(self, gradients: Params, learning_rate: tf.Tensor) -> tf.Tensor:
        gradient, norm = clip_by_norm(self._replica.layout.pack(gradients), self._config.grad_norm_clip)
        self._replica.apply(gradient, learning_rate)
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
