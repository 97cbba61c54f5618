"""Returns, advantages and losses, as pure functions. None knows a network.

Returns and advantages take arrays or tensors whose first axis is time, and a step's discount is 0 where nothing follows
it. A loss gives one number for every sample, since algorithms differ in whether they sum them or take their mean.
"""

from typing import Any

import tensorflow as tf

from tfdist.nn import ops
from tfdist.nn.ops import require_rank
from tfdist.rl.distributions import pick


def discounted_returns(r_t: Any, discount_t: Any, bootstrap: Any) -> Any:
    """R_t = r_t + discount_t R_(t+1), where the R beyond the last step is `bootstrap`.

    Args:
        r_t: [T, ...].
        discount_t: The same shape, or [T] for all the other axes alike.
        bootstrap: [...].
    """
    require_rank(len(r_t.shape) - 1, bootstrap=bootstrap)
    if len(discount_t.shape) != 1:
        require_rank(len(r_t.shape), discount_t=discount_t)
    return ops.scan_backwards(lambda later, r, discount: r + discount * later, [r_t, discount_t], bootstrap)


def generalised_advantages(r_t: Any, v_t: Any, v_tp1: Any, gamma: float, gae_lambda: float, ends: Any) -> Any:
    """A_t = r_t + gamma v_(t+1) - v_t + gamma lambda A_(t+1) (Schulman et al. 2015, arXiv 1506.02438).

    Args:
        r_t: Rewards, [T, B] like all the others.
        v_t: The values seen when acting.
        v_tp1: The next state's value: 0 after a real ending, the final observation's after a time limit.
        gamma: The discount.
        gae_lambda: The trace's decay.
        ends: Where an episode ends, either way.
    """
    require_rank(2, r_t=r_t, v_t=v_t, v_tp1=v_tp1, ends=ends)
    errors = r_t + gamma * v_tp1 - v_t
    return discounted_returns(errors, ops.where(ends, 0.0, gamma * gae_lambda), 0 * errors[-1])


def truncated_ratios(log_ratios: tf.Tensor) -> tf.Tensor:
    """min(1, pi / mu), from ln(pi / mu), as a constant. Here pi is the learner's policy, and mu the one that acted."""
    return tf.stop_gradient(tf.exp(tf.minimum(log_ratios, 0.0)))


def vtrace(
    r_t: tf.Tensor, v_t: tf.Tensor, v_tp1: tf.Tensor, log_ratios_t: tf.Tensor, gamma: float, decay: float, ends: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """V-trace (Espeholt et al. 2018, arXiv 1802.01561), with both of its ratios cut at 1.

    The arguments are those of `generalised_advantages`, with `decay` for lambda, and those of `truncated_ratios`.

    Returns:
        The values' targets v_t + rho_t A_t, and the advantages A_t = r_t + gamma v_(t+1) - v_t + gamma lambda
        rho_(t+1) A_(t+1). On policy these are the generalised advantages, and with a lambda of 1 the targets are the
        n-step returns.
    """
    require_rank(2, r_t=r_t, v_t=v_t, v_tp1=v_tp1, log_ratios_t=log_ratios_t, ends=ends)
    rho_t, errors = truncated_ratios(log_ratios_t), r_t + gamma * v_tp1 - v_t
    rho_tp1 = tf.pad(rho_t[1:], [(0, 1), (0, 0)])
    advantages = discounted_returns(errors, tf.where(ends, 0.0, gamma * decay * rho_tp1), 0 * errors[-1])
    return v_t + rho_t * advantages, advantages


def standardise(advantages: Any) -> Any:
    """An array, moved to mean 0 and std 1."""
    return (advantages - advantages.mean()) / (advantages.std() + 1e-10)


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


def q_loss(q_tm1: tf.Tensor, a_tm1: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """(target - Q(state, action))^2, from the values of all actions, [N, actions], and the other two of shape [N]."""
    require_rank(2, q_tm1=q_tm1)
    return squared_error(pick(q_tm1, a_tm1), targets)


def double_q_targets(r_t: tf.Tensor, discount_t: tf.Tensor, q_t: tf.Tensor, selector_t: tf.Tensor) -> tf.Tensor:
    """r + discount q_t(argmax selector_t) (van Hasselt et al. 2016, arXiv 1509.06461).

    Both `q_t` and `selector_t` are [N, actions]. If they are the same values, this is the target of plain Q-learning.
    """
    require_rank(1, r_t=r_t, discount_t=discount_t)
    require_rank(2, q_t=q_t, selector_t=selector_t)
    return r_t + discount_t * pick(q_t, tf.argmax(selector_t, axis=1))


def soft_values(q: tf.Tensor, log_probs: tf.Tensor, temperature: tf.Tensor | float) -> tf.Tensor:
    """SAC's value of a state, min Q(a) - temperature ln pi(a), for one action drawn in it (arXiv 1812.05905).

    The lowest of the critics' values, [critics, N], is taken because the policy seeks out their errors upwards.
    """
    require_rank(2, q=q)
    require_rank(1, log_probs=log_probs)
    return tf.reduce_min(q, axis=0) - temperature * log_probs


def temperature_loss(log_temperature: tf.Tensor, log_probs: tf.Tensor, target_entropy: float) -> tf.Tensor:
    """ln temperature (-ln pi(a) - target_entropy). It raises the temperature while the entropy is below the target."""
    require_rank(1, log_probs=log_probs)
    return log_temperature * tf.stop_gradient(-log_probs - target_entropy)
