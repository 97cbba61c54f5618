"""Stable-Baselines3's PPO on simple_spread through SuperSuit, with the settings that these flags give `tfdist ppo`.

    PYTHONPATH=. PATH/bin/python benchmarks/batched_sb3.py --preset=simple_spread --seed=1

Prints one JSON line.
"""

import json
import sys
from typing import Any

import numpy as np
import stable_baselines3
import supersuit
import torch
from batched import spread_return
from mpe2 import simple_spread_v4
from ppo_sb3 import learner
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

from tfdist.ppo.config import PPOConfig
from tfdist.settings import arguments


class Repaired(VecEnvWrapper):
    """Passes on the seed, and marks each ending as the time limit that it is. SuperSuit's adapter does neither."""

    def seed(self, seed: int | None = None) -> list[int | None]:
        self.venv.venv.reset(seed=seed)
        return [seed] * self.num_envs

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for row in np.flatnonzero(dones):
            infos[row]["TimeLimit.truncated"] = True
        return observations, rewards, dones.astype(bool), infos


def main() -> None:
    """Trains, and then plays the games that tfdist's policy plays."""
    torch.set_num_threads(1)
    config = arguments.parse(PPOConfig, sys.argv[1:], "ppo").settings
    game = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
    games = supersuit.concat_vec_envs_v1(game, config.num_envs // game.num_envs, base_class="stable_baselines3")
    envs = VecNormalize(Repaired(games), gamma=config.gamma)
    model = learner(
        config,
        envs,
        {"net_arch": list(config.hidden_sizes)},
        n_steps=config.rollout_steps,
        learning_rate=lambda left: config.learning_rate * max(left, 0),
        max_grad_norm=config.max_grad_norm,
    )
    model.learn(config.total_steps)
    mean = spread_return(lambda seen: model.predict(envs.normalize_obs(seen), deterministic=True)[0])
    peer = f"Stable-Baselines3 {stable_baselines3.__version__}, SuperSuit {supersuit.__version__}"
    print(json.dumps({"peer": peer, "steps": model.num_timesteps, "mean_return": mean}))


if __name__ == "__main__":
    main()
