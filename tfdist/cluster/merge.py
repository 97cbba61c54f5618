"""How the local steps of asynchronous workers are merged.

Workers that start from nearly the same weights correct nearly the same errors. Summed, the changes of W workers correct
each error W times over, and the weights swing ever wider. Averaged, they are stable, but all that the workers do not
have in common is learnt W times too slowly. So the ps decides weight by weight, and adds only what is not done yet.

With one worker, all of this is exactly the optimiser's own steps.
"""

import math

import tensorflow as tf

# Beyond these, a worker's own steps are too long to learn from, and the weights no longer settle.
_LARGEST_RATE_FACTOR, _LARGEST_REACH = 3.0, 1.5


def not_yet_done(change: tf.Tensor, moved: tf.Tensor, reach: tf.Tensor) -> tf.Tensor:
    """What is left of a worker's change to each weight, given how far the others have `moved` it since the pull.

    That is all of it if they went the other way, and nothing if they went `reach` times as far or further.
    """
    return change * tf.clip_by_value(reach - tf.math.divide_no_nan(moved, change), 0, 1)


def reach(workers: int) -> float:
    """It is 1 up to 8 workers. More make so few exchanges each that a weight may need to go further in one."""
    return min(max(1, workers / 8), _LARGEST_REACH)


def rate_factor(workers: int) -> float:
    """What a worker multiplies the learning rate by, to make up for the part of its change that is left out.

    It is the square-root rule for a larger batch, from the two workers that learning rates here are chosen for.
    """
    return min(math.sqrt(max(1, workers / 2)), _LARGEST_RATE_FACTOR)


def mean_square(local: tf.Tensor, pulled: tf.Tensor, shared: tf.Tensor, decay: tf.Tensor) -> tf.Tensor:
    """The shared moving average, as if the worker's gradients had come after all those that it holds by now.

    Args:
        local: The worker's copy, after its steps.
        pulled: The same before them.
        shared: The ps's.
        decay: Over all of those steps.
    """
    return decay * shared + tf.nn.relu(local - decay * pulled)  # Rounding must not make it negative.
