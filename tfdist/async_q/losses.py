"""The one-step Q-learning update, as pure functions."""

from typing import NamedTuple

import tensorflow as tf

from tfdist.async_q.network import Activations, q_values
from tfdist.nn.layout import Params


class Batch(NamedTuple):
    """Transitions from the states at t - 1 to those at t."""

    states_tm1: tf.Tensor
    actions_tm1: tf.Tensor
    rewards_t: tf.Tensor
    terminals_t: tf.Tensor
    states_t: tf.Tensor


def targets(online: Params, target: Params, batch: Batch, discount: float, double_q: bool) -> tf.Tensor:
    """y = r + discount (1 - terminal) Q_target(next, a), where a is the target network's best action.

    With `double_q` it is the online network's best action (van Hasselt et al., 2016).
    """
    q_t, _ = q_values(target, batch.states_t)
    ranking = q_values(online, batch.states_t)[0] if double_q else q_t
    value_t = _pick(q_t, tf.argmax(ranking, axis=1))
    return batch.rewards_t + tf.where(batch.terminals_t, 0.0, discount * value_t)


def loss_and_gradients(
    online: Params, batch: Batch, targets_tm1: tf.Tensor, known: Activations | None = None
) -> tuple[tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]:
    """The mean of (y - Q(state, action))^2, the Q values behind it, and its gradients by name.

    `known` is as for `q_values`.
    """
    with tf.GradientTape() as tape:
        tape.watch(online)
        q_tm1, _ = q_values(online, batch.states_tm1, known)
        loss = tf.reduce_mean(tf.square(targets_tm1 - _pick(q_tm1, batch.actions_tm1)))
    return loss, q_tm1, tape.gradient(loss, dict(online))


def clip_each(gradients: Params, norm: float) -> dict[str, tf.Tensor]:
    """Scales every variable's gradient down to `norm` on its own."""
    return {name: tf.clip_by_norm(gradient, norm) for name, gradient in gradients.items()}


def _pick(q: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(q * tf.one_hot(actions, q.shape[1]), axis=1)
