"""UNREAL's loss. Each of its terms is a pure function of tensors, and a sum over time and cells rather than a mean.

A segment is padded to n steps. The network's outputs for it have n + 1 rows, the last of them for the bootstrap.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.nn.layout import Params
from tfdist.nn.torso import SideEffects
from tfdist.nn.xla import Fused
from tfdist.rl import distributions
from tfdist.rl.distributions import restrict
from tfdist.rl.losses import actor_critic, discounted_returns, squared_error
from tfdist.unreal.experience import Segment, UnrealBatch
from tfdist.unreal.network import UNITS, UnrealNetwork

_FLOOR = 1e-20  # The original raises a probability to this before it takes the logarithm.


class UnrealLoss:
    """A3C's loss plus those of the auxiliary tasks in the batch, in the form that a `Learner` takes."""

    def __init__(self, network: UnrealNetwork, pc_gamma: float, pc_weight: float, *, corrected: bool) -> None:
        """Pixel control has a discount and a weight of its own."""
        self._network, self._pc_gamma, self._pc_weight, self._corrected = network, pc_gamma, pc_weight, corrected
        self._fused_terms = Fused(self._terms)  # They are many small ops, which XLA runs as one.

    @staticmethod
    def inputs(batch: UnrealBatch, gamma: float, entropy_beta: float) -> tuple[Any, ...]:
        """What to give the learner. The discount and the entropy's weight are inputs because they follow a schedule."""
        return *batch.split_off_frames(), np.float32(gamma), np.float32(entropy_beta)

    def __call__(self, params: Params, inputs: tuple[Any, ...], _: SideEffects) -> tuple[tf.Tensor, Params]:
        frames, batch, gamma, entropy_beta = inputs
        outputs = heads(self._network, params, frames, batch, self._corrected)
        terms = self._fused_terms(outputs, batch, gamma, entropy_beta)
        return tf.add_n(list(terms.values())), terms

    def _terms(self, outputs: Params, batch: UnrealBatch, gamma: float, entropy_beta: float) -> Params:
        terms = {}
        terms["policy"], terms["value"] = a3c(outputs["policy"], outputs["value"], batch.rollout, gamma, entropy_beta)
        if batch.pixel_control:
            terms["pc"] = self._pc_weight * pixel_control(outputs["pc"], batch.pixel_control, self._pc_gamma)
        if batch.value_replay:
            terms["vr"] = value_replay(outputs["vr"], batch.value_replay, gamma)
        if batch.reward_prediction:
            terms["rp"] = reward_prediction(outputs["rp"], batch.reward_prediction.label)
        return terms


def heads(network: UnrealNetwork, params: Params, frames: tf.Tensor, batch: UnrealBatch, corrected: bool) -> Params:
    """What the losses need of the network: for each segment, its n steps and then its bootstrap.

    All tasks pass through the shared layers together, since a few large products are faster than many small ones.
    """
    segments = batch.segments()
    features = network.features(params, frames)
    action_reward = tf.concat([segment.action_reward for segment in segments.values()], axis=0)
    features, rp_features = tf.split(features, [action_reward.shape[0], -1])
    inputs = network.lstm_inputs(params, features, action_reward)
    inputs = tf.transpose(tf.reshape(inputs, [len(segments), -1, inputs.shape[1]]), [1, 0, 2])
    # The rollout goes on from the actor's state, and the replayed segments start from zeros.
    c0, h0 = (tf.pad(part[None], [[0, len(segments) - 1], [0, 0]]) for part in batch.state)
    _, h = network.lstm(params, inputs, c0, h0)

    # The bootstrap is picked by a one-hot product, because with an index XLA would compile again for every length.
    at_end = tf.one_hot([segment.length for segment in segments.values()], h.shape[0], axis=0)[..., None]
    bootstrap = tf.reduce_sum(at_end * h, axis=0, keepdims=True)
    if not corrected:  # The original shows the LSTM a replay's last frame alone, as if an episode began there.
        zeros = tf.zeros([len(segments), UNITS])
        _, alone = network.lstm(params, tf.reduce_sum(at_end * inputs, axis=0, keepdims=True), zeros, zeros)
        bootstrap = tf.concat([bootstrap[:, :1], alone[:, 1:]], axis=1)
    h = dict(zip(segments, tf.unstack(tf.concat([h[:-1], tf.stop_gradient(bootstrap)], 0), axis=1), strict=True))

    outputs = {"policy": network.policy(params, h["base"]), "value": network.value(params, h["base"])[:, 0]}
    if batch.pixel_control:
        outputs["pc"] = network.pixel_q(params, h["pc"])
    if batch.value_replay:
        outputs["vr"] = network.value(params, h["vr"])[:, 0]
    if batch.reward_prediction:
        outputs["rp"] = network.reward_logits(params, rp_features)
    return outputs


def n_step_returns(segment: Segment, bootstrap: tf.Tensor, gamma: float) -> tf.Tensor:
    """The discounted returns, which end in `bootstrap`, or in 0 after a terminal. A padded step has a discount of 1."""
    steps_left = segment.length - tf.range(segment.actions.shape[0])
    discounts = tf.where(steps_left > 0, tf.where((steps_left == 1) & segment.terminal, 0.0, gamma), 1.0)
    return discounted_returns(_masked(segment, segment.rewards), discounts, tf.stop_gradient(bootstrap))


def a3c(
    logits: tf.Tensor, values: tf.Tensor, rollout: Segment, gamma: float, entropy_beta: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """The policy's loss and the value function's."""
    probs, returns = tf.nn.softmax(restrict(logits, rollout.allowed)[:-1]), n_step_returns(rollout, values[-1], gamma)
    log_probs, entropies = distributions.log_prob(probs, rollout.actions, _FLOOR), distributions.entropy(probs, _FLOOR)
    policy, value = actor_critic(log_probs, entropies, values[:-1], returns, entropy_beta)
    return _total(rollout, policy), 0.25 * _total(rollout, value)


def pixel_control(q: tf.Tensor, segment: Segment, gamma: float) -> tf.Tensor:
    """n-step Q-learning in every cell of [n + 1, 20, 20, actions], with the cell's change as the reward."""
    allowed = None if segment.allowed is None else tf.gather(segment.allowed, segment.length)
    returns = n_step_returns(segment, tf.reduce_max(restrict(q[-1], allowed), axis=-1), gamma)
    return 0.5 * _total(segment, squared_error(distributions.pick(q[:-1], segment.actions[:, None, None]), returns))


def value_replay(values: tf.Tensor, segment: Segment, gamma: float) -> tf.Tensor:
    """The value function's loss again, on a replayed segment."""
    return 0.5 * _total(segment, squared_error(values[:-1], n_step_returns(segment, values[-1], gamma)))


def reward_prediction(logits: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
    """The cross-entropy of [1, 3] logits."""
    return -distributions.log_prob(tf.nn.softmax(logits), tf.reshape(label, [1]), _FLOOR)[0]


def _masked(segment: Segment, by_step: tf.Tensor) -> tf.Tensor:
    real = tf.sequence_mask(segment.length, segment.actions.shape[0], tf.float32)
    return by_step * tf.reshape(real, [-1] + [1] * (len(by_step.shape) - 1))


def _total(segment: Segment, by_step: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(_masked(segment, by_step))
