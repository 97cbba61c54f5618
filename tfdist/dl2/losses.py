"""DL2's losses. Probabilities and logits are [batch, actions]; everything else is [batch]."""

import tensorflow as tf

# A logit that gives no probability, and is finite so that gradients stay so.
NEVER = -1e9


def negative_entropy(probs: tf.Tensor, epsilon: float) -> tf.Tensor:
    """What the original logs as entropy: the mean of y ln(y + epsilon) over the batch and over the actions."""
    return tf.reduce_mean(probs * tf.math.log(probs + epsilon))


def imitation_loss(probs: tf.Tensor, actions: tf.Tensor, function: str) -> tf.Tensor:
    """The distance from the teacher's actions. An action of -1 stands for a label of all zeros."""
    labels = tf.one_hot(actions, probs.shape[1])
    if function == "Cross_Entropy":
        return -tf.reduce_mean(tf.reduce_sum(labels * tf.math.log(tf.clip_by_value(probs, 1e-10, 1)), axis=1))
    return tf.reduce_mean((tf.square if function == "Mean_Square" else tf.abs)(probs - labels))


def policy_loss(
    logits: tf.Tensor,
    stored_probs: tf.Tensor,
    actions: tf.Tensor,
    advantages: tf.Tensor,
    entropy_weight: tf.Tensor,
    entropy_epsilon: float,
    corrected: bool,
) -> tuple[tf.Tensor, tf.Tensor]:
    """mean(-advantage ln y[action]) + entropy_weight * negative entropy of y; and that negative entropy.

    The original puts the probabilities that were stored with the action in place of y, and sends the gradient through
    the current network. `corrected` takes y from the current network, under the stored mask.
    """
    if corrected:
        log_probs = tf.nn.log_softmax(tf.where(stored_probs > 0, logits, NEVER))
    else:
        # Equal to the stored logarithms, but with the derivative of the logits.
        stored = tf.where(stored_probs > 0, tf.math.log(stored_probs), NEVER)
        log_probs = tf.nn.log_softmax(stored + (logits - tf.stop_gradient(logits)))
    taken = tf.reduce_sum(tf.one_hot(actions, logits.shape[1]) * log_probs, axis=1)
    entropy = negative_entropy(tf.exp(log_probs), entropy_epsilon)
    return -tf.reduce_mean(tf.stop_gradient(advantages) * taken) + entropy_weight * entropy, entropy
