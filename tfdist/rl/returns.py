"""Returns and advantages, as pure functions of tensors or arrays. Time is the first axis.

A step's discount is 0 where nothing follows it.
"""

from typing import Any

from tfdist.nn import ops


def discounted_returns(r_t: Any, discount_t: Any, bootstrap: Any) -> Any:
    """R_t = r_t + discount_t R_(t+1), where the R beyond the last step is `bootstrap`.

    Args:
        r_t: [T, ...].
        discount_t: The same shape, or [T] for all the other axes alike.
        bootstrap: [...].
    """
    ops.require_rank(len(r_t.shape) - 1, bootstrap=bootstrap)
    if len(discount_t.shape) != 1:
        ops.require_rank(len(r_t.shape), discount_t=discount_t)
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
    ops.require_rank(2, r_t=r_t, v_t=v_t, v_tp1=v_tp1, ends=ends)
    errors = r_t + gamma * v_tp1 - v_t
    return discounted_returns(errors, ops.where(ends, 0.0, gamma * gae_lambda), 0 * errors[-1])


def standardise(advantages: Any) -> Any:
    """An array, moved to mean 0 and std 1."""
    return (advantages - advantages.mean()) / (advantages.std() + 1e-10)
