"""How the local steps of asynchronous workers are merged.

Workers that start from nearly the same weights correct nearly the same errors. Summed, the changes of W workers correct
each error W times over, and the weights swing ever wider. Averaged, they are stable, but all that the workers do not
have in common is learnt W times too slowly. So the ps decides weight by weight, and adds only what is not done yet.

With one worker, all of this is exactly the optimiser's own steps.
"""

import math

import tensorflow as tf

# With a larger factor a worker's own steps are too long to learn from. With a larger reach the weights never settle.
_LARGEST_RATE_FACTOR, _LARGEST_REACH = 3.0, 1.5


def not_yet_done(change: tf.Tensor, moved: tf.Tensor, reach: tf.Tensor) -> tf.Tensor:
    """What is left of a worker's change to each weight, given how far the others have `moved` it since the pull.

    That is all of it if they went the other way, and nothing if they went `reach` times as far or further.
    """
    return change * tf.clip_by_value(reach - tf.math.divide_no_nan(moved, change), 0, 1)


def reach(workers: int) -> float:
    """How far the workers together may move a weight, as a multiple of one worker's change.

    Up to 8 workers it is 1, so that a correction which they share is made only once. More workers divide the same
    budget into fewer exchanges each, so the weights must be allowed to move further in each.
    """
    return min(max(1, workers / 8), _LARGEST_REACH)


def rate_factor(workers: int) -> float:
    """What a worker multiplies the learning rate by, to make up for the part of its change that is left out.

    More workers act like a larger batch, whose rate may grow with its square root. The default rates suit two workers.
    """
    return min(math.sqrt(max(1, workers / 2)), _LARGEST_RATE_FACTOR)


def mean_square(local: tf.Tensor, pulled: tf.Tensor, shared: tf.Tensor, decay: tf.Tensor) -> tf.Tensor:
    """The shared moving average, as if the worker's gradients had come after all those that it holds by now.

    Args:
        local: The worker's copy, after its steps.
        pulled: The worker's copy, before its steps.
        shared: The value on the ps now.
        decay: The average's decay over all of the worker's steps together.
    """
    return decay * shared + tf.nn.relu(local - decay * pulled)  # Rounding must not make it negative.
