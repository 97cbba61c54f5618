"""Losses, as pure functions of tensors. None knows a network.

Each gives one number for every sample, since the algorithms differ in whether they sum them or take their mean.
"""

import tensorflow as tf

from tfdist.nn.ops import require_rank


def squared_error(estimates: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """(target - estimate)^2. The targets are constants."""
    require_rank(len(estimates.shape), targets=targets)
    return tf.square(tf.stop_gradient(targets) - estimates)


def actor_critic(
    log_probs: tf.Tensor, entropies: tf.Tensor, values: tf.Tensor, returns: tf.Tensor, entropy_weight: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """A3C's two losses (Mnih et al. 2016, arXiv 1602.01783), from tensors of shape [N].

    Returns:
        The policy's, -(R - V) log pi(a) - entropy_weight H(pi), in which the advantage R - V is a constant; and the
        value function's, (R - V)^2.
    """
    require_rank(1, log_probs=log_probs, entropies=entropies, values=values, returns=returns)
    advantages = tf.stop_gradient(returns - values)
    return -advantages * log_probs - entropy_weight * entropies, squared_error(values, returns)


def clipped_surrogate(
    log_probs: tf.Tensor, old_log_probs: tf.Tensor, advantages: tf.Tensor, clip_range: float
) -> tf.Tensor:
    """PPO's policy loss (Schulman et al. 2017, arXiv 1707.06347), from tensors of shape [N].

    It is -min(A r, A clip(r, 1 - clip_range, 1 + clip_range)), where r is the new probability over the old.
    """
    require_rank(1, log_probs=log_probs, old_log_probs=old_log_probs, advantages=advantages)
    ratio = tf.exp(log_probs - old_log_probs)
    clipped = tf.clip_by_value(ratio, 1 - clip_range, 1 + clip_range)
    return -tf.minimum(advantages * ratio, advantages * clipped)
