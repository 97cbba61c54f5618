"""Q-learning's target and loss, as pure functions of tensors."""

import tensorflow as tf

from tfdist.nn.ops import require_rank
from tfdist.rl.distributions import pick
from tfdist.rl.losses import squared_error


def one_step_targets(r_t: tf.Tensor, discount_t: tf.Tensor, q_t: tf.Tensor, selector_t: tf.Tensor) -> tf.Tensor:
    """y = r + discount Q(next state, a), where a is the action that `selector_t` rates highest.

    Args:
        r_t: Rewards, [N].
        discount_t: [N], with 0 where nothing follows.
        q_t: The target network's values of the next states, [N, actions].
        selector_t: The same, or for double Q-learning the online network's (van Hasselt et al. 2016).
    """
    require_rank(1, r_t=r_t, discount_t=discount_t)
    require_rank(2, q_t=q_t, selector_t=selector_t)
    return r_t + discount_t * pick(q_t, tf.argmax(selector_t, axis=1))


def q_loss(q_tm1: tf.Tensor, a_tm1: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """The mean of (y - Q(state, action))^2."""
    require_rank(2, q_tm1=q_tm1)
    return tf.reduce_mean(squared_error(pick(q_tm1, a_tm1), targets))
