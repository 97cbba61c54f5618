"""Memory, masks, mixed observations and the user's own torso."""

import json

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import tfdist
from tests.ppo.toys import collector, settings, toy
from tfdist import load_checkpoint, load_model
from tfdist.errors import UserError
from tfdist.ppo.trainer import sequence_batches
from tfdist.rl.actor_critic.network import ActorCritic
from tfdist.rl.agent import environment

QUICK = ["--num_envs=8", "--rollout_steps=16", "--epochs=4", "--learning_rate=0.01", "--hidden_sizes=16"]
TOYS = "tests.ppo.toys"


def train(run_dir, name, *flags, status=0):
    alone = ["--num_workers=0", "--num_threads=1", f"--run_dir={run_dir}"]
    return tfdist("ppo", f"--env_name={toy(name)}", *QUICK, *flags, *alone, status=status)


def score(run_dir, *flags):
    return tfdist("evaluate", run_dir, "--json", "--episodes=40", *flags).json()["mean_return"]


def score_of_act(run_dir, name, episodes=20):
    """Plays the bare environment, as a user's program does."""
    model, env, total = load_model(run_dir), gymnasium.make(toy(name), disable_env_checker=True), 0
    for seed in range(episodes):
        (observation, info), state, ended = env.reset(seed=seed), None, False
        while not ended:
            action, state = model.act(observation, state, info.get("action_mask"))
            observation, reward, ended, _, info = env.step(action)
            total += reward
    return total / episodes


@pytest.mark.slow
def test_an_lstm_learns_what_only_memory_can_tell(tmp_path):
    train(tmp_path, "Recall", "--lstm_size=8", "--sequence_length=6", "--total_steps=2600")
    assert score(tmp_path) == score_of_act(tmp_path, "Recall") == 1
    model, state = load_model(tmp_path), None
    for obs in ([[-1], [1]], [[0], [0]], [[0], [0]]):
        outputs = model.predict(obs, state=state)
        state = outputs["next_state"]
    assert outputs["actions"].tolist() == [0, 1]
    assert "--lstm_size cannot be 4" in train(tmp_path, "Recall", "--lstm_size=4", status=2).err


def test_sequences_replay_what_was_acted_with_the_memory_cleared_at_every_episode():
    config = settings(toy("Clock"), env_kwargs='{"max_episode_steps": 3}', lstm_size=4, normalize_returns=False)
    worker = collector(config.replace(gae_lambda=0.0))
    worker.collect(envs=2, steps=1)
    samples, _ = worker.collect(envs=2, steps=6)
    assert samples["starts"].ravel().tolist() == [0, 0, 1, 0, 0, 1] * 2
    heads = samples["old_heads"]
    assert heads[2] == pytest.approx(heads[5]) and heads[2] != pytest.approx(heads[3])

    params, batch = tf.nest.map_structure(tf.constant, (worker._arrays(), samples))
    replayed = worker.network(params, batch, length=6)
    assert replayed.head.numpy() == pytest.approx(heads, abs=1e-6)
    # At the time limit, the last observation is valued with the memory of its own episode.
    last = {"numbers": tf.constant([[3.0]]), "states": replayed.states[1:2]}
    assert samples["returns"][1] == pytest.approx(1 + 0.99 * worker.network(params, last).values[0].numpy(), abs=1e-5)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=3).filter(sum), st.integers(1, 5), st.integers(0, 9))
def test_a_minibatch_is_whole_sequences_of_single_environments_and_misses_no_step(envs, length, more):
    steps = length + more
    sequences = sequence_batches(np.random.default_rng(0), envs, steps, length, 2 * length, 1).reshape(-1, length)
    assert (np.diff(sequences) == 1).all() and (sequences[:, 0] // steps == sequences[:, -1] // steps).all()
    assert set(sequences.ravel()) == set(range(sum(envs) * steps))


def test_a_masked_action_is_never_taken_and_the_best_of_the_others_is_learned(tmp_path):
    assert "its mask allows" in train(tmp_path, "Doors", "--total_steps=1280").err
    assert score(tmp_path, "--nogreedy", '--env_kwargs={"form": "method"}') > 1.9  # Chance has 1.5, the best 2.33.
    model = load_model(tmp_path)
    assert [model.act([0], action_mask=mask)[0] for mask in ([1, 1, 0, 0], [1, 0, 1, 0], [1] * 4)] == [1, 2, 3]
    assert {model.act([0], action_mask=[1, 0, 0, 0], greedy=False)[0] for _ in range(20)} == {0}


def test_the_loss_sees_the_mask():
    worker = collector(settings(toy("Doors"), env_kwargs='{"form": "method"}'))
    batch = {name: tf.constant(array[:1]) for name, array in worker.collect(envs=1, steps=2)[0].items()}
    step = worker.learner.differentiate(batch | {"advantages": tf.ones(1)})
    assert step.report["policy/entropy"].numpy() == pytest.approx(np.log(2), abs=1e-3)
    assert (step.gradients["policy/head/bias"].numpy() != 0).tolist() == batch["masks"][0].numpy().tolist()
    assert not settings(toy("Doors"), use_action_mask=False).masked


@pytest.mark.parametrize(
    ("mask", "message"), [([0] * 4, "allows no action"), ([1] * 3, "must have 4 entries"), ([0, -1e9, 0, 0], "holds 1")]
)
def test_a_mask_that_makes_no_sense_is_refused(mask, message):
    with pytest.raises(UserError, match=f"Doors-v0: .*{message}"):
        collector(settings(toy("Doors"), env_kwargs=json.dumps({"mask": mask})))


def test_images_and_numbers_both_reach_the_network_and_the_rest_is_said_to_be_skipped(capsys):
    config = settings(toy("Signs"), image_size=36, convolutions="small", lstm_size=2, sequence_length=4)
    said = capsys.readouterr().err
    assert "note is skipped" in said and "log is skipped" in said and "view as one RGB image" in said
    worker = collector(config)
    samples, _ = worker.collect(envs=1, steps=24)
    assert (samples["images"].shape, samples["numbers"].shape) == ((24, 36, 36, 3), (24, 2))
    assert len(np.unique(samples["old_heads"].round(7), axis=0)) == 4
    step = worker.compiler.function(worker.learner.differentiate)(samples)
    assert all(np.any(gradient) for gradient in step.gradients.values())


def test_weights_that_were_trained_on_flattened_text_keep_it():
    config = settings(toy("Anything"), env_kwargs='{"observations": "dict_with_text"}')
    assert config.observation_shape == (3,)
    with environment.make_environment(config.replace(observation_shape=(8,))) as env:
        assert env.reset()[0].shape == (8,)


def test_a_keras_torso_gets_the_parts_of_a_dictionary_by_name(tmp_path):
    train(tmp_path, "Signs", f"--network={TOYS}:signs_torso", "--image_size=36", "--total_steps=1280")
    assert score(tmp_path) == score_of_act(tmp_path, "Signs") == 1
    assert load_checkpoint(tmp_path).arrays["torso/0_kernel"].shape == (2 * 2 * 3 + 2, 32)
    assert "does not fit" in tfdist("evaluate", tmp_path, "--network=", status=2).err


def test_the_activation_and_the_first_std_are_the_flags():
    network = ActorCritic(settings(toy("Aim"), activation="relu", initial_std=0.25))
    assert np.exp(network.initial_weights(0)["policy/log_std"]) == pytest.approx([0.25])
    assert {layer.activation for layer in network.layers} == {"relu", None}
