"""The targets of all four algorithms, as one pure function. Time is the first axis.

| Algorithm | q_t comes from | a_t | lambda |
| One-step Q | The target network | The best action | 0 |
| Sarsa | The target network | The action that is taken | 0 |
| n-step Q | The target network | The best action | 1 |
| PQN | The online network | The best action | In between |

Double Q-learning (van Hasselt et al. 2016) lets the online network say which action is the best.
"""

import numpy as np

from tfdist.nn.ops import require_rank
from tfdist.rl.losses import discounted_returns


def lambda_targets(
    r_t: np.ndarray, discount_t: np.ndarray, q_t: np.ndarray, a_t: np.ndarray, ends_t: np.ndarray, q_lambda: float
) -> np.ndarray:
    """Peng's Q(lambda): y_t = r_t + discount_t ((1 - lambda) q_t(a_t) + lambda y_(t+1)).

    Where the rollout or an episode ends there is no y_(t+1), and q_t(a_t) has all the weight.

    Args:
        r_t: Rewards, [T, N] like the other arrays.
        discount_t: 0 where nothing follows. A time limit keeps the discount.
        q_t: The values of the state that each step led to, [T, N, actions].
        a_t: The action to value there.
        ends_t: Where an episode ends, either way.
        q_lambda: 0 gives one-step targets, and 1 the longest n-step return that the rollout holds.
    """
    require_rank(2, r_t=r_t, discount_t=discount_t, a_t=a_t, ends_t=ends_t)
    require_rank(3, q_t=q_t)
    v_t = np.take_along_axis(q_t, a_t[..., None], axis=2)[..., 0]
    lambda_t = np.where(ends_t, 0, q_lambda)
    return discounted_returns(r_t + discount_t * (1 - lambda_t) * v_t, discount_t * lambda_t, v_t[-1])
