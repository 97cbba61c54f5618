"""UNREAL's loss terms, as pure functions of tensors. Each is a sum over time and cells, never a mean.

A sequence is padded to n steps. The network's outputs for it have n + 1 rows, the last of them for the bootstrap.
"""

import tensorflow as tf

from tfdist.rl import distributions
from tfdist.rl.distributions import restrict
from tfdist.rl.losses import actor_critic, discounted_returns, squared_error
from tfdist.unreal.batch import Sequence

_FLOOR = 1e-20  # Of a probability inside a logarithm.


def n_step_returns(sequence: Sequence, bootstrap: tf.Tensor, gamma: float) -> tf.Tensor:
    """The returns back from `bootstrap`, or from 0 after a terminal. The padding just hands the bootstrap on."""
    steps_left = sequence.length - tf.range(sequence.actions.shape[0])
    discounts = tf.where(steps_left > 0, tf.where((steps_left == 1) & sequence.terminal, 0.0, gamma), 1.0)
    return discounted_returns(_masked(sequence, sequence.rewards), discounts, tf.stop_gradient(bootstrap))


def a3c(
    logits: tf.Tensor, values: tf.Tensor, rollout: Sequence, gamma: float, entropy_beta: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """The policy's loss and the value function's."""
    probs, returns = tf.nn.softmax(restrict(logits, rollout.allowed)[:-1]), n_step_returns(rollout, values[-1], gamma)
    log_probs, entropies = distributions.log_prob(probs, rollout.actions, _FLOOR), distributions.entropy(probs, _FLOOR)
    policy, value = actor_critic(log_probs, entropies, values[:-1], returns, entropy_beta)
    return _total(rollout, policy), 0.25 * _total(rollout, value)


def pixel_control(q: tf.Tensor, sequence: Sequence, gamma: float) -> tf.Tensor:
    """n-step Q-learning in every cell of [n + 1, 20, 20, actions], with the cell's change as the reward."""
    allowed = None if sequence.allowed is None else tf.gather(sequence.allowed, sequence.length)
    returns = n_step_returns(sequence, tf.reduce_max(restrict(q[-1], allowed), axis=-1), gamma)
    return 0.5 * _total(sequence, squared_error(distributions.pick(q[:-1], sequence.actions[:, None, None]), returns))


def value_replay(values: tf.Tensor, sequence: Sequence, gamma: float) -> tf.Tensor:
    """The value function's loss again, on a replayed sequence."""
    return 0.5 * _total(sequence, squared_error(values[:-1], n_step_returns(sequence, values[-1], gamma)))


def reward_prediction(logits: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
    """The cross-entropy of [1, 3] logits."""
    return -distributions.log_prob(tf.nn.softmax(logits), tf.reshape(label, [1]), _FLOOR)[0]


def _masked(sequence: Sequence, by_step: tf.Tensor) -> tf.Tensor:
    real = tf.sequence_mask(sequence.length, sequence.actions.shape[0], tf.float32)
    return by_step * tf.reshape(real, [-1] + [1] * (len(by_step.shape) - 1))


def _total(sequence: Sequence, by_step: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(_masked(sequence, by_step))
