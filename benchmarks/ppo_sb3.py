"""Stable-Baselines3's PPO with the settings of `tfdist ppo` or the sizes of `tfdist thought_game`.

    PYTHONPATH=. PATH/bin/python benchmarks/ppo_sb3.py ppo --preset=cartpole
    PYTHONPATH=. PATH/bin/python benchmarks/ppo_sb3.py thought_game --max_seconds=15

Other flags are those of the tfdist command, read by its own parser. That Python needs stable-baselines3 and absl-py,
and numba for the thought game. Prints one JSON line.
"""

import argparse
import json
import math
import time
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack, VecNormalize

from tfdist.ppo.config import PPOConfig
from tfdist.settings import arguments
from tfdist.thought_sc2.config import ThoughtGameConfig

THOUGHT_GAME_ENVS, THOUGHT_GAME_ROLLOUT, THOUGHT_GAME_WIDTH = 100, 256, 64
EPISODES = 20


class Clock(BaseCallback):
    """Times whole iterations, after a first one for warming up, and stops between two."""

    def __init__(self, seconds: float | None) -> None:
        super().__init__()
        self._seconds = math.inf if seconds is None else seconds
        self._marks: list[tuple[int, float, float]] = []
        self._late = False

    def _on_rollout_start(self) -> None:
        self._marks.append((self.model.num_timesteps, time.perf_counter(), time.process_time()))
        self._late = len(self._marks) > 2 and self._marks[-1][1] - self._marks[0][1] >= self._seconds

    def _on_step(self) -> bool:
        return not self._late

    def _on_training_end(self) -> None:
        if not self._late:
            self._on_rollout_start()

    def rates(self) -> dict[str, int]:
        steps, seconds, cpu_seconds = np.subtract(self._marks[-1], self._marks[1])
        return {"steps": self._marks[-1][0], "rate": round(steps / seconds), "per_cpu_s": round(steps / cpu_seconds)}


class Trunk(BaseFeaturesExtractor):
    """The two ReLU layers that the thought game's policy and value share."""

    def __init__(self, space: gymnasium.spaces.Box) -> None:
        super().__init__(space, width := THOUGHT_GAME_WIDTH)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(space.shape[0], width), torch.nn.ReLU(), torch.nn.Linear(width, width), torch.nn.ReLU()
        )

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.layers(observations)


def learner(config: PPOConfig | ThoughtGameConfig, envs: VecEnv, policy: dict[str, Any], **settings: Any) -> Any:
    """PPO with the settings that both commands have."""
    return stable_baselines3.PPO(
        "CnnPolicy" if len(envs.observation_space.shape) == 3 else "MlpPolicy",
        envs,
        batch_size=config.batch_size,
        n_epochs=config.epochs,
        gamma=config.gamma,
        gae_lambda=config.gae_lambda,
        clip_range=config.clip_range,
        ent_coef=config.entropy_weight,
        vf_coef=config.value_weight,
        policy_kwargs={**policy, "optimizer_kwargs": {"eps": config.adam_epsilon}},
        seed=config.seed,
        device="cuda" if config.device == "gpu" else "cpu",
        **settings,
    )


def unit_actions(env: gymnasium.Env) -> gymnasium.Env:
    """As in tfdist, -1 and 1 are the bounds of a continuous action."""
    if isinstance(env.action_space, gymnasium.spaces.Box):
        return gymnasium.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    return env


def ppo(config: PPOConfig, subprocesses: bool) -> dict[str, Any]:
    """Trains, then plays the most likely actions. SB3 scales the rewards where tfdist normalises the returns."""
    spread = {"n_envs": config.num_envs, "vec_env_cls": SubprocVecEnv if subprocesses else None}
    if config.atari_protocol:
        envs, policy = VecFrameStack(make_atari_env(f"ale_py:{config.env_name}", **spread), 4), {}
    else:
        envs = make_vec_env(lambda: unit_actions(gymnasium.make(config.env_name, **config.env_arguments())), **spread)
        activation = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[config.activation]
        policy = {"net_arch": list(config.hidden_sizes), "activation_fn": activation}
        policy["log_std_init"] = math.log(config.initial_std)
        if config.normalize_observations or config.normalize_returns:
            envs = VecNormalize(
                envs, norm_obs=config.normalize_observations, norm_reward=config.normalize_returns, gamma=config.gamma
            )
    model = learner(
        config,
        envs,
        policy,
        n_steps=config.rollout_steps,
        learning_rate=lambda left: config.learning_rate * (max(left, 0) if config.anneal else 1),
        max_grad_norm=config.max_grad_norm,
    )
    model.learn(config.total_steps, clock := Clock(config.max_seconds))
    if config.max_seconds is not None:
        envs.close()
        return clock.rates()
    recent = float(np.mean([episode["r"] for episode in model.ep_info_buffer]))
    envs.training = False
    mean, _ = evaluate_policy(model, envs, EPISODES)
    return {**clock.rates(), "recent_return": round(recent, 1), "mean_return": round(float(mean), 1)}


def thought_game(config: ThoughtGameConfig) -> dict[str, Any]:
    """Trains at the first level, for the speed alone."""
    envs = make_vec_env(
        lambda: gymnasium.make("tfdist/ThoughtGame-v0", difficulty=config.initial_diff), THOUGHT_GAME_ENVS
    )
    policy = {"net_arch": [], "features_extractor_class": Trunk}
    model = learner(config, envs, policy, n_steps=THOUGHT_GAME_ROLLOUT, learning_rate=config.learning_rate)
    model.learn(10**9, clock := Clock(15.0 if config.max_seconds is None else config.max_seconds))
    return clock.rates()


def main() -> None:
    """Runs the peer of one command."""
    configs = {"ppo": PPOConfig, "thought_game": ThoughtGameConfig}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("command", choices=configs)
    parser.add_argument("--torch_threads", type=int, default=1)
    parser.add_argument("--subprocesses", action="store_true", help="one for each environment of ppo")
    options, flags = parser.parse_known_args()
    torch.set_num_threads(options.torch_threads)
    config = arguments.parse(configs[options.command], flags, options.command).settings
    figures = ppo(config, options.subprocesses) if options.command == "ppo" else thought_game(config)
    print(json.dumps({"peer": f"Stable-Baselines3 {stable_baselines3.__version__}", **figures}))


if __name__ == "__main__":
    main()
