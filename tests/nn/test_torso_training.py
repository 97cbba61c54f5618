"""A user's torso computes in every trainer what it would in Keras."""

import sys

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers

import tfdist
from tests import helpers

SOLO = {"num_workers": 0, "num_threads": 1}
PPO = {"total_steps": 64, "num_envs": 2, "rollout_steps": 16, "batch_size": 16, "epochs": 1, **SOLO}


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def around(layer):
    def torso(space):
        return keras.Sequential([keras.Input(space.shape), layers.Dense(8, "tanh"), layer(), layers.Rescaling(100.0)])

    return torso


class Dropping(layers.Layer):
    def call(self, x, training=False):
        return tf.nn.dropout(x, 0.5) if training else x


class Ids(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, largest=255, dtype=np.uint8):
        self.largest = largest
        self.observation_space = spaces.Dict(id=spaces.Box(0, largest, (1,), dtype), size=spaces.Box(0, 99, (1,)))

    def reset(self, *, seed=None, options=None):
        ids = self.np_random.integers(self.largest - 9, self.largest, 1, self.observation_space["id"].dtype)
        return {"id": ids, "size": 99 * self.np_random.random(1, np.float32)}, {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {}


class Recorder(tf.Module):
    """Notes the inputs that it is given."""

    def __init__(self, seen):
        self.note = lambda x: seen.append(np.array(x)) or x

    def __call__(self, parts):
        x = tf.concat([parts["id"], parts["size"]], axis=1) if isinstance(parts, dict) else parts
        return tf.ensure_shape(tf.numpy_function(self.note, [x], tf.float32), x.shape)


def test_integers_arrive_whole_beside_standardised_floats():
    seen = []
    model = tfdist.learn("ppo", Ids, network=lambda _: Recorder(seen), **PPO)
    model.act({"id": np.uint8([250]), "size": np.float32([99])})
    ((whole, standardised),) = seen[-1]
    assert whole == 250 and 1 < standardised < 3


def test_q_learning_does_not_scale_the_bytes_of_a_torso():
    def bytes_alone():
        env = Ids()
        return gymnasium.wrappers.TransformObservation(env, lambda parts: parts["id"], env.observation_space["id"])

    seen = []
    model = tfdist.learn("async_q", bytes_alone, network=lambda _: Recorder(seen), max_step=32, **SOLO)
    assert max(map(np.max, seen)) >= 246
    model.act(np.uint8([250]))
    assert seen[-1].tolist() == [[250]]


def test_an_id_that_float32_would_round_is_refused():
    with pytest.raises(tfdist.UserError, match="would round"):
        tfdist.learn("ppo", lambda: Ids(2**40, np.int64), network=lambda _: Recorder([]), **PPO)


def bounded(space):
    start = keras.initializers.RandomUniform(0, 0.001)
    first = layers.Dense(8, "tanh", kernel_initializer=start, kernel_constraint=keras.constraints.NonNeg())
    return keras.Sequential([keras.Input(space.shape), first, layers.Dense(4, kernel_constraint="unit_norm")])


def assert_bounded(arrays, scope):
    assert arrays[f"{scope}/0_kernel"].min() >= 0  # They start within one step of that bound.
    assert np.linalg.norm(arrays[f"{scope}/2_kernel"], axis=0) == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "flags"), [("ppo", PPO), ("a3c", {"total_steps": 200, "exchange_period": 1, **SOLO})]
)
def test_constraints_hold_wherever_the_optimiser_runs(trainer, flags):
    model = tfdist.learn(trainer, "CartPole-v1", network=bounded, learning_rate=0.01, **flags)
    assert_bounded(model.checkpoint.arrays, "torso")


@pytest.mark.slow
def test_constraints_hold_when_a_ps_merges_the_workers_steps(tmp_path):
    # The script imports Keras before the tasks are forked, so none of them has to.
    (tmp_path / "command.py").write_text("import keras, sys, tfdist.cli; sys.exit(tfdist.cli.run(sys.argv[1:]))")
    flags = ["--algorithm=pqn", "--env_name=CartPole-v1", f"--network={__name__}:bounded", "--learning_rate=0.01"]
    argv = [sys.executable, "command.py", "async_q", *flags, "--max_step=1024", "--num_workers=2", "--run_dir=run"]
    with helpers.Process(argv, "log.txt", fork=True) as process:
        assert process.wait() == 0, process.output
    assert_bounded(tfdist.load_checkpoint("run").arrays, "prediction/torso")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "flags"),
    [
        (Dropping, {}),
        (layers.BatchNormalization, {}),
        (lambda: layers.Dropout(0.5), {"num_threads": 2, "learners": "all"}),
    ],
)
def test_ppos_ratio_starts_at_one_and_then_moves(layer, flags):
    """The figure is of an iteration's last minibatch. The first iteration has two, and the shorter second has one."""
    flags = PPO | flags | {"total_steps": 48, "anneal": False}
    tfdist.learn("ppo", "CartPole-v1", network=around(layer), learning_rate=0.01, run_dir="run", **flags)
    moved, still = (line["policy/approx_kl"] for line in helpers.metrics("run"))
    assert still < 1e-9 < 1e-4 < moved


@pytest.mark.slow
@pytest.mark.parametrize(("trainer", "flags"), [("ppo", PPO), ("async_q", {"max_step": 128, **SOLO})])
def test_a_seed_fixes_a_run_with_dropout(trainer, flags):
    torso = around(lambda: layers.Dropout(0.5))
    first, again = (tfdist.learn(trainer, "CartPole-v1", network=torso, **flags).checkpoint for _ in range(2))
    np.testing.assert_equal(dict(first.arrays), dict(again.arrays))


@pytest.mark.slow
def test_batch_normalisation_is_the_same_with_many_learners():
    flags = PPO | {"network": around(layers.BatchNormalization), "num_threads": 2, "total_steps": 32}
    one, many = (tfdist.learn("ppo", "CartPole-v1", learners=who, **flags).checkpoint.arrays for who in ("one", "all"))
    np.testing.assert_equal(dict(one), dict(many))
    assert (one["torso/5_moving_variance"] != 1).all()


@pytest.mark.slow
def test_a_run_goes_on_with_a_variable_frozen():
    class Affine(tf.Module):
        def __init__(self, learns):
            self.gain, self.shift = tf.Variable(tf.ones(4), trainable=learns), tf.Variable(tf.zeros(4))

        def __call__(self, x):
            return self.gain * x + self.shift

    def train(learns, steps):
        flags = PPO | {"total_steps": steps, "run_dir": "run"}
        return tfdist.learn("ppo", "CartPole-v1", network=lambda _: Affine(learns), **flags).checkpoint.arrays

    first, last = train(True, 32), train(False, 64)
    assert [(first[name] == last[name]).all() for name in ("torso/0_Variable", "torso/1_Variable")] == [True, False]
