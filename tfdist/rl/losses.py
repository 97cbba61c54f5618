"""PPO's loss terms (Schulman et al. 2017, arXiv 1707.06347), as pure functions of one minibatch."""

import tensorflow as tf

_SMALLEST_PROBABILITY = 1e-10


def clipped_log(probs: tf.Tensor) -> tf.Tensor:
    """ln p, with p held within [1e-10, 1]."""
    return tf.math.log(tf.clip_by_value(probs, _SMALLEST_PROBABILITY, 1.0))


def log_prob(probs: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """The clipped log-probability [N] of each row's action."""
    probs.shape.assert_has_rank(2)
    return clipped_log(tf.reduce_sum(probs * tf.one_hot(actions, probs.shape[1]), axis=1))


def entropy(probs: tf.Tensor) -> tf.Tensor:
    """The mean over rows of -sum(p ln p)."""
    probs.shape.assert_has_rank(2)
    return -tf.reduce_mean(tf.reduce_sum(probs * clipped_log(probs), axis=1))


def clip_loss(log_probs: tf.Tensor, old_log_probs: tf.Tensor, advantages: tf.Tensor, clip_range: float) -> tf.Tensor:
    """-mean(min(A r, A clip(r, 1 - e, 1 + e))), where r is the ratio of the new probability to the old."""
    for tensor in (log_probs, old_log_probs, advantages):
        tensor.shape.assert_has_rank(1)
    ratio = tf.exp(log_probs - old_log_probs)
    clipped = tf.clip_by_value(ratio, 1 - clip_range, 1 + clip_range)
    return -tf.reduce_mean(tf.minimum(advantages * ratio, advantages * clipped))


def value_loss(values: tf.Tensor, returns: tf.Tensor, corrected: bool = True) -> tf.Tensor:
    """The mean of (R_i - V_i)^2, or as Thought-SC2 has it, of (R_j - V_i)^2 over all pairs.

    The mean over pairs is the squared distance to the mean return plus the returns' variance, which costs N, not N^2.
    """
    values.shape.assert_has_rank(1)
    returns.shape.assert_has_rank(1)
    if corrected:
        return tf.reduce_mean(tf.square(returns - values))
    mean, variance = tf.nn.moments(returns, axes=[0])
    return tf.reduce_mean(tf.square(mean - values)) + variance
