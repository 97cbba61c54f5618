"""Stable-Baselines3's DQN on async Q's task. `async_q_speed.py` runs this in a virtualenv that has it.

It gets the same network, tfdist's own environment code, exploration 0.1, and one update of 32 samples per 32 steps.
"""

import argparse
import functools
import json
import time

import gymnasium
import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack
from torch import nn

from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.environment import make_environment

BATCH = 32


class Torso(BaseFeaturesExtractor):
    """The original's hidden layers."""

    def __init__(self, observation_space: gymnasium.Space) -> None:
        super().__init__(observation_space, features_dim=256)
        self.layers = nn.Sequential(
            *(nn.Conv2d(4, 16, 8, 4), nn.ReLU()),
            *(nn.Conv2d(16, 32, 4, 2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(2592, 256), nn.ReLU()),
        )

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return self.layers(states)


def breakout() -> gymnasium.Env:
    """Grey frames with their channel axis first."""
    game = make_environment(AsyncQConfig(history_length=1), training=True)
    return gymnasium.wrappers.TransformObservation(
        game, functools.partial(np.transpose, axes=(2, 0, 1)), gymnasium.spaces.Box(0, 255, (1, 84, 84), np.uint8)
    )


def main() -> None:
    """Prints the steps per second after a warm-up, as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--subprocesses", action="store_true")
    parser.add_argument("--seconds", type=float, default=20)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    envs = (SubprocVecEnv if options.subprocesses else DummyVecEnv)([breakout] * options.envs)
    model = DQN(
        "CnnPolicy",
        VecFrameStack(envs, 4, channels_order="first"),
        buffer_size=1000,
        learning_starts=0,
        batch_size=BATCH,
        train_freq=BATCH // options.envs,
        target_update_interval=40_000,
        exploration_initial_eps=0.1,
        exploration_final_eps=0.1,
        policy_kwargs={"features_extractor_class": Torso, "net_arch": [], "optimizer_class": torch.optim.RMSprop},
        device="cpu",
        seed=0,
    )
    model.learn(1024)
    first, began, cpu = model.num_timesteps, time.monotonic(), time.process_time()
    model.learn(10**9, lambda *_: time.monotonic() - began < options.seconds, reset_num_timesteps=False)
    steps = model.num_timesteps - first
    rate, cpu_ms = steps / (time.monotonic() - began), 1000 * (time.process_time() - cpu) / steps
    print(json.dumps({"rate": round(rate), "main_process_cpu_ms_per_step": round(cpu_ms, 2)}))
    envs.close()


if __name__ == "__main__":
    main()
