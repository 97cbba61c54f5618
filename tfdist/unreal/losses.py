"""UNREAL's loss. Every term is a sum over time and cells, never a mean."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfdist.nn import lstm
from tfdist.nn.layout import Params
from tfdist.unreal import network, weights
from tfdist.unreal.batch import Batch, Sequence


class Factors(NamedTuple):
    """The loss's discounts and weights, as numbers or as scalar tensors."""

    gamma: float
    gamma_pc: float
    entropy_beta: float
    pixel_change_lambda: float


def loss_terms(params: Params, batch: Batch, factors: Factors, corrected: bool) -> dict[str, tf.Tensor]:
    """The weighted terms of the loss, whose plain sum is minimised: `policy`, `value`, `pc`, `vr` and `rp`."""
    named = {"base": batch.rollout, "pc": batch.pixel_control, "vr": batch.value_replay}
    sequences = {name: sequence for name, sequence in named.items() if sequence is not None}
    frames = [sequence.frames for sequence in sequences.values()]
    if batch.reward_prediction is not None:
        frames.append(batch.reward_prediction.frames)

    # All tasks pass through the shared layers together: a few large products run, and compile, faster than many small.
    features = network.features(params, tf.concat([tf.cast(part, tf.float32) for part in frames], axis=0))
    action_reward = tf.concat([sequence.action_reward for sequence in sequences.values()], axis=0)
    rows = action_reward.shape[0]
    projected = tf.reshape(
        network.project(params, features[:rows], action_reward), [len(sequences), -1, 4 * weights.UNITS]
    )
    # Replayed sequences start from a zero state.
    c0, h0 = (tf.pad(part[None], [[0, len(sequences) - 1], [0, 0]]) for part in batch.state)
    _, outputs = network.unroll(params, tf.transpose(projected, [1, 0, 2]), (c0, h0))

    h = outputs[:, 0]
    values = network.value(params, h)
    errors = _errors(batch.rollout, values[:-1], _row(values, batch.rollout.length), factors.gamma)
    probabilities = network.policy(params, h[:-1])
    terms = {
        "policy": policy_loss(probabilities, batch.rollout, tf.stop_gradient(errors), factors.entropy_beta),
        "value": 0.25 * tf.reduce_sum(errors**2),
    }

    def replay(name: str, head: Callable[[Params, tf.Tensor], tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        index = list(sequences).index(name)
        last = _bootstrap_output(projected[index], outputs[:, index], sequences[name].length, corrected)
        estimates = head(params, tf.concat([outputs[:-1, index], last[None]], axis=0))
        return estimates[:-1], estimates[-1]

    if batch.pixel_control is not None:
        q_tm1, q_t = replay("pc", network.pixel_q)
        chosen = tf.reduce_sum(q_tm1 * tf.one_hot(batch.pixel_control.actions, q_t.shape[2])[:, None, None], axis=3)
        errors = _errors(batch.pixel_control, chosen, tf.reduce_max(q_t, axis=2), factors.gamma_pc)
        terms["pc"] = factors.pixel_change_lambda * 0.5 * tf.reduce_sum(errors**2)
    if batch.value_replay is not None:
        terms["vr"] = 0.5 * tf.reduce_sum(_errors(batch.value_replay, *replay("vr", network.value), factors.gamma) ** 2)
    if batch.reward_prediction is not None:
        terms["rp"] = -_log(_row(network.reward_probabilities(params, features[rows:]), batch.reward_prediction.label))
    return terms


def policy_loss(probabilities: tf.Tensor, rollout: Sequence, advantages: tf.Tensor, entropy_beta: float) -> tf.Tensor:
    """-sum_t (advantage_t log pi_t(a_t) + entropy_beta entropy(pi_t)) over the real steps."""
    logs = _log(probabilities)
    taken = tf.reduce_sum(logs * tf.one_hot(rollout.actions, logs.shape[1]), axis=1)
    entropy = -tf.reduce_sum(probabilities * logs, axis=1)
    return -tf.reduce_sum(_real_steps(rollout) * (advantages * taken + entropy_beta * entropy))


def n_step_returns(sequence: Sequence, bootstrap: tf.Tensor, gamma: float) -> tf.Tensor:
    """R_t = r_t + gamma R_(t+1), back from `bootstrap`, or from 0 after a terminal. Padding's rows mean nothing."""
    steps = sequence.actions.shape[0]
    t = tf.range(steps, dtype=tf.float32)
    ahead = t[None, :] - t[:, None]
    discounts = tf.where(ahead >= 0, gamma**ahead, 0.0) * _real_steps(sequence)
    remaining = tf.maximum(tf.cast(sequence.length, tf.float32) - t, 0.0)
    reach = tf.where(sequence.terminal, 0.0, gamma**remaining)
    returns = discounts @ tf.reshape(sequence.rewards, [steps, -1]) + reach[:, None] * tf.reshape(bootstrap, [1, -1])
    return tf.reshape(returns, sequence.rewards.shape)


def _errors(sequence: Sequence, estimates: tf.Tensor, bootstrap: tf.Tensor, gamma: float) -> tf.Tensor:
    """Returns minus estimates, 0 in the padding. The returns are constants."""
    errors = n_step_returns(sequence, tf.stop_gradient(bootstrap), gamma) - estimates
    return errors * tf.reshape(_real_steps(sequence), [-1] + [1] * (errors.shape.rank - 1))


def _bootstrap_output(projected: tf.Tensor, outputs: tf.Tensor, length: tf.Tensor, corrected: bool) -> tf.Tensor:
    """The LSTM's output for the frame that a replayed sequence bootstraps from.

    The original shows the LSTM that frame alone, as if an episode began there. Corrected, the state carries on.
    """
    return tf.stop_gradient(_row(outputs, length) if corrected else lstm.start(_row(projected, length))[1])


def _row(rows: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """`rows[index]`. Written that way, XLA would compile the whole update again for every value of the index."""
    return tf.tensordot(tf.one_hot(index, rows.shape[0]), rows, axes=1)


def _real_steps(sequence: Sequence) -> tf.Tensor:
    return tf.sequence_mask(sequence.length, sequence.actions.shape[0], tf.float32)


def _log(probabilities: tf.Tensor) -> tf.Tensor:
    return tf.math.log(tf.clip_by_value(probabilities, 1e-20, 1.0))
