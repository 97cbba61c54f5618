"""Returns and generalised advantages (Schulman et al. 2015, arXiv 1506.02438). Time is the first axis."""

import numpy as np


def discounted_sums(terms: np.ndarray, discounts: np.ndarray | float) -> np.ndarray:
    """s_t = terms_t + discounts_t s_(t+1), with 0 beyond the end. A discount of 0 ends an episode."""
    discounts = np.broadcast_to(discounts, terms.shape)
    sums = np.array(terms, np.float64)
    for t in reversed(range(len(sums) - 1)):
        sums[t] += discounts[t] * sums[t + 1]
    return sums


def generalised_advantages(
    r_t: np.ndarray,
    v_t: np.ndarray,
    v_tp1: np.ndarray,
    gamma: float,
    gae_lambda: float,
    ends: np.ndarray | bool = False,
) -> np.ndarray:
    """A_t = r_t + gamma v_(t+1) - v_t + gamma lambda A_(t+1).

    Args:
        r_t: Rewards.
        v_t: The values seen when acting.
        v_tp1: The next state's value: 0 after a real ending, the final observation's after a time limit.
        gamma: The discount.
        gae_lambda: The trace's decay.
        ends: Where an episode ends, either way. Zeros that pad the arrays after an end need no mark.
    """
    return discounted_sums(r_t + gamma * v_tp1 - v_t, gamma * gae_lambda * np.logical_not(ends))


def standardise(advantages: np.ndarray) -> np.ndarray:
    """To mean 0 and deviation 1."""
    return (advantages - advantages.mean()) / (advantages.std() + 1e-10)
