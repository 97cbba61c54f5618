"""The targets and losses of DQN and SAC, on numbers worked by hand."""

import math

import numpy as np
import pytest
import tensorflow as tf

from tests.rl.test_replay import Counter, collector
from tfdist.dqn.config import DQNConfig
from tfdist.dqn.trainer import DQN, spread_epsilons
from tfdist.nn.torso import SideEffects
from tfdist.rl import losses
from tfdist.rl.distributions import LOG_TEMPERATURE, SquashedGaussian
from tfdist.rl.replay import Replay
from tfdist.sac.config import SACConfig
from tfdist.sac.trainer import SAC

LINEAR = {"observation_shape": (1,), "hidden_sizes": (), "normalize_observations": False}


def batch_of(n_step):
    """From 1 and 2 the episode terminates at 3. From 4 and 5 it meets a time limit at 6. The discount is a half."""
    replay = Replay(9, n_step, discount=0.5)
    replay.add(collector(Counter()).collect(4))
    batch = replay.sample(99, np.random.default_rng(0))
    batch = {name: x[np.unique(batch["observations"], return_index=True)[1]] for name, x in batch.items()}
    return batch | {"numbers": batch["observations"], "next_numbers": batch["next_observations"]}


def tensors(arrays):
    return {name: tf.constant(np.float32(x)) for name, x in arrays.items()}


@pytest.mark.parametrize(
    ("double_q", "allowed", "value_at_6"), [(True, [1, 1], 6), (False, [1, 1], 18), (True, [1, 0], 18)]
)
def test_dqn_bootstraps_at_a_time_limit_and_not_at_an_ending(double_q, allowed, value_at_6):
    system = DQN(DQNConfig(**LINEAR, action_bounds=((0, 1),), dueling=False, double_q=double_q))
    # Q is (x, 2x), and the target network's is (2x + 6, 6). Its bias would show if an ending were bootstrapped from.
    online = tensors({"q/head/weights": [[1, 2]], "q/head/bias": [0, 0]})
    target = tensors({"q/head/weights": [[2, 0]], "q/head/bias": [6, 6]})
    batch = batch_of(n_step=2)
    batch |= {"actions": batch["actions"][:, None], "next_masks": np.array([allowed] * 4, bool)}
    batch["weights"] = np.float32([1, 1, 0.5, 1])
    result = system.loss(online, target, {name: tf.constant(x) for name, x in batch.items()}, SideEffects())
    targets = np.array([2 + 3 / 2, 3, 5 + 6 / 2 + value_at_6 / 4, 6 + value_at_6 / 2])
    errors = targets - [2, 2, 4, 10]
    np.testing.assert_allclose(result.errors, abs(errors))
    assert float(result.loss) == pytest.approx(np.mean(batch["weights"] * errors**2))


def test_dueling_adds_the_value_to_centred_advantages():
    network = DQN(DQNConfig(**LINEAR, action_bounds=((0, 1),))).network
    weights = {"q/head/weights": [[1, 3]], "q/head/bias": [0, 0], "value/head/weights": [[10]], "value/head/bias": [1]}
    np.testing.assert_allclose(network(tensors(weights), tensors({"numbers": [[2]]})), [[19, 23]])


def test_exploration_is_spread_as_in_ape_x():
    assert spread_epsilons(np.arange(8), 8, 0.4, 7) == pytest.approx(0.4 ** np.arange(1, 9))
    assert spread_epsilons(np.arange(1), 1, 0.5, 2) == pytest.approx([0.25])


def test_a_squashed_density_allows_for_the_tanh_and_stays_finite():
    distribution = SquashedGaussian((1,), [(0, 10)])
    head = np.float32([[0.5, math.log(2)], [50, 0]])
    actions, log_probs = distribution.draw(tf.constant(head), tf.constant([[0.25], [0.0]]))
    normal = -(0.25**2) / 2 - math.log(2) - math.log(math.tau) / 2
    np.testing.assert_allclose(actions, [[math.tanh(1)], [1]], rtol=1e-6)
    expected = [normal - math.log(1 - math.tanh(1) ** 2), 100 - math.log(4) - math.log(math.tau) / 2]
    np.testing.assert_allclose(log_probs, expected, rtol=1e-5)
    played = distribution.for_env(distribution.choose(head, None))
    np.testing.assert_allclose(played, [[5 + 5 * math.tanh(0.5)], [10]], rtol=1e-6)
    np.testing.assert_allclose(distribution.serve(tf.constant(head))["actions"], played, rtol=1e-6)


def test_each_of_sacs_losses_reaches_only_its_own_weights():
    system = SAC(SACConfig(**LINEAR, discrete=False, action_shape=(1,), action_bounds=((-1, 1),)))

    def critics(*rows):
        """Each is x times its first number, plus the action times its second."""
        kernels = {f"critic{i}/head/weights": np.transpose([row]) for i, row in enumerate(rows)}
        return tensors(kernels | {"critic0/head/bias": [0], "critic1/head/bias": [0]})

    policy = tensors({"policy/head/weights": [[0, 0]], "policy/head/bias": [0, 0], LOG_TEMPERATURE: math.log(2)})
    params = policy | critics([1, 3], [2, 5])
    batch = tensors(
        batch_of(n_step=1) | {"actions": np.zeros((4, 1)), "noise": np.zeros((4, 2, 1)), "weights": [1] * 4}
    )
    with tf.GradientTape() as tape:
        tape.watch(params)
        loss, _, report = system.loss(params, params | critics([4, 0], [3, 0]), batch, SideEffects())
    gradients = tape.gradient(loss, params)

    x, entropy = np.array([1, 2, 4, 5]), math.log(math.tau) / 2  # Every action drawn is 0, the mode of N(0, 1).
    bonus = 2 * entropy
    targets = np.array([2 + (3 * 2 + bonus) / 2, 3, 5 + (3 * 5 + bonus) / 2, 6 + (3 * 6 + bonus) / 2])
    assert float(report["loss/critic"]) == pytest.approx(np.mean([(targets - x) ** 2, (targets - 2 * x) ** 2]))
    assert float(report["loss/policy"]) == pytest.approx(-(x.mean() + bonus))
    np.testing.assert_allclose(gradients["critic0/head/bias"], [np.mean(x - targets)], rtol=1e-5)
    np.testing.assert_allclose(gradients["policy/head/bias"], [-3, -2], rtol=1e-5)  # The lower critic; the entropy.
    assert float(gradients[LOG_TEMPERATURE]) == pytest.approx(entropy + 1)


def test_a_stray_axis_is_refused():
    with pytest.raises(ValueError, match="r_t must have rank 1"):
        losses.double_q_targets(tf.zeros([2, 1]), tf.zeros(2), tf.zeros([2, 3]), tf.zeros([2, 3]))
