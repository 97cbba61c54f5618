"""Reinforcement learning that explores in the weights, not in the actions.

One job's bid moves the mean JCT far less than chance does, and its effect can come hours later. A change of the weights
moves all bids alike for a whole episode. So each episode is played twice, with the weights moved by +noise and by
-noise, and the difference gives the policy gradient (Sehnke et al. 2010; Salimans et al. 2017, arXiv 1703.03864).
"""

import numpy as np

from tfdist.nn.ops import require_rank


def noise(seed: int, size: int) -> np.ndarray:
    """A direction among the weights. Only its seed travels between the chief and a worker."""
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def search_gradient(noises: np.ndarray, jcts: np.ndarray) -> np.ndarray:
    """The direction in which the logarithm of the mean JCT rises. Light and heavy workloads therefore count alike.

    Args:
        noises: [pairs, weights].
        jcts: [pairs, 2] the mean JCT with the noise added, and with it subtracted.

    Returns:
        The mean of difference * noise, with the differences scaled to a root mean square of 1.
    """
    require_rank(2, noises=noises, jcts=jcts)
    differences = np.log(jcts[:, 0] / jcts[:, 1])
    scale = np.sqrt(np.mean(differences**2)) + 1e-12
    return np.mean(differences[:, None] / scale * noises, axis=0)
