"""Thought-SC2's loss, as pure functions of one minibatch."""

import tensorflow as tf

from tfdist.nn.layout import Params
from tfdist.nn.ops import batch_moments, require_rank
from tfdist.rl import distributions
from tfdist.rl.losses import clipped_surrogate, squared_error


def loss_terms(
    probs: tf.Tensor, values: tf.Tensor, batch: Params, clip_range: float, corrected: bool
) -> dict[str, tf.Tensor]:
    """The means of PPO's three terms: `clip`, `value` and `entropy`."""
    log_probs = distributions.log_prob(probs, batch["actions"])
    return {
        "clip": tf.reduce_mean(clipped_surrogate(log_probs, batch["old_log_probs"], batch["advantages"], clip_range)),
        "value": value_loss(values, batch["returns"], corrected),
        "entropy": tf.reduce_mean(distributions.entropy(probs)),
    }


def total(terms: Params, value_weight: float, entropy_weight: float) -> tf.Tensor:
    """What is minimised."""
    return terms["clip"] + value_weight * terms["value"] - entropy_weight * terms["entropy"]


def value_loss(values: tf.Tensor, returns: tf.Tensor, corrected: bool) -> tf.Tensor:
    """The mean of (R_i - V_i)^2, or as the original has it, of (R_j - V_i)^2 over all pairs.

    The mean over pairs is the squared distance to the mean return plus the returns' variance, which costs N, not N^2.
    """
    require_rank(1, values=values, returns=returns)
    if corrected:
        return tf.reduce_mean(squared_error(values, returns))
    mean, variance, _ = batch_moments(returns, axes=[0])
    return tf.reduce_mean(tf.square(mean - values)) + variance
