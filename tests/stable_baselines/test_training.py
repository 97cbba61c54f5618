"""`--init_from` an agent of stable-baselines 2 starts a run from the very same policy and values."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

from tests.helpers import tfdist, untrained
from tests.stable_baselines.saving import Agent, moments, save_beside
from tfdist import load_checkpoint, load_model
from tfdist.checkpoint.names import TARGET_SCOPE
from tfdist.rl.distributions import LOG_TEMPERATURE
from tfdist.sac.trainer import SACNetwork

PENDULUM, CARTPOLE = (Box(-8, 8, (3,)), Box(-2, 2, (1,))), (Box(-5, 5, (4,)), Discrete(2))
PONG = (Box(0, 255, (84, 84, 4), np.uint8), Discrete(6))
CASES = {
    "ppo": ("PPO2", PENDULUM, "Pendulum-v0", {"layers": [5], "act_fun": tf.nn.relu}),
    "impala": ("A2C", CARTPOLE, "CartPole-v1", {"policy": "MlpLstmPolicy", "layers": [5], "n_lstm": 4}),
    "a3c": ("A2C", PONG, "PongNoFrameskip-v4", {"policy": "CnnPolicy"}),
    "dqn": ("DQN", CARTPOLE, "CartPole-v1", {"policy": "LnMlpPolicy", "layers": [5]}),
    "sac": ("SAC", PENDULUM, "Pendulum-v0", {"layers": [5, 6]}),
}


@pytest.mark.parametrize("command", CASES)
def test_a_run_starts_from_the_agents_policy_values_and_normalisation(command, tmp_path):
    algorithm, (observations, actions), env_id, options = CASES[command]
    agent = Agent(algorithm, observations, actions, **options)
    path, rewards_std = agent.save(tmp_path / f"{env_id}.zip"), 1
    observations.seed(0)
    raw = inputs = np.array([observations.sample() for _ in range(3)])
    if raw.ndim == 2:
        save_beside(path, obs_rms=moments([1] * raw.shape[1], [4] * raw.shape[1]), ret_rms=moments(7, 9))
        inputs, rewards_std = (raw - 1) / 2, 3
    model = load_model(untrained(tmp_path / "run", command, f"--init_from={path}"))
    expected, predicted, arrays = agent(inputs), model.predict(raw), model.checkpoint.arrays
    for name in expected.keys() & predicted.keys():
        scale = rewards_std if name in ("values", "q") else 1
        assert predicted[name] == pytest.approx(expected[name] * scale, abs=1e-3), name
    assert (model.config.gamma, model.config.earlier_steps) == (0.9, 1000 if raw.ndim == 2 else 1)
    assert model.config.learning_rate < model.config.defaults()["learning_rate"] / 9

    if command == "sac":
        assert model.config.warm_up_steps == 20_000
        target = {name.removeprefix(TARGET_SCOPE): x for name, x in arrays.items() if name.startswith(TARGET_SCOPE)}
        for weights in (arrays, target):
            values = SACNetwork(model.config).critics(weights, inputs, np.float32(expected["actions"] / 2))
            assert values.numpy() == pytest.approx(3 * np.hstack([expected["qf1"], expected["qf2"]]).T, abs=1e-3)
        assert arrays[LOG_TEMPERATURE] == pytest.approx(agent.params["model/log_ent_coef:0"] + np.log(3))


def test_a_run_keeps_the_time_feature_and_resumes_without_the_agent(tmp_path):
    agent = Agent("PPO2", Box(-8, 8, (4,)), PENDULUM[1], layers=[5])
    save_beside(
        path := agent.save(tmp_path / "Pendulum-v0.pkl"), config={"env_wrapper": "utils.wrappers.TimeFeatureWrapper"}
    )
    run = untrained(tmp_path / "run", "ppo", f"--init_from={path}", "--gamma=0.5")
    scores = [
        tfdist("evaluate", each, "--greedy", "--episodes=2", "--json").json()["mean_return"] for each in (path, run)
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)
    path.unlink()
    assert load_checkpoint(untrained(run, "ppo")).settings["gamma"] == 0.5


@pytest.mark.parametrize(
    ("algorithm", "options", "flags", "message"),
    [
        ("TD3", {}, ["sac"], "no trainer has the networks of TD3"),
        ("PPO2", {"net_arch": [4, 4]}, ["ppo"], "no trainer has this arrangement of layers"),
        ("SAC", {}, ["ppo"], "train it with tfdist sac"),
        ("PPO2", {}, ["ppo", "--hidden_sizes=8"], "--hidden_sizes cannot be"),
        ("PPO2", {}, ["ppo", "--env_name=CartPole-v1"], "was trained in"),
    ],
)
def test_what_a_trainer_cannot_go_on_from_is_refused(algorithm, options, flags, message, tmp_path):
    path = Agent(algorithm, *PENDULUM, **options).save(tmp_path / "Pendulum-v0.zip")
    local = ["--num_workers=0", f"--run_dir={tmp_path / 'run'}"]
    assert message in tfdist(*flags, *local, f"--init_from={path}", status=2).err
