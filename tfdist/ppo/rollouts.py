"""Steps environments for a fixed number of steps, across the ends of their episodes."""

from typing import Any

import gymnasium
import numpy as np

from tfdist.errors import UserError
from tfdist.ppo import environment
from tfdist.ppo.config import GymConfig
from tfdist.ppo.distributions import distribution_of
from tfdist.ppo.network import Actor, observation_dtype
from tfdist.rl.returns import generalised_advantages


class Player:
    """One environment, with its episode in progress."""

    def __init__(self, env: gymnasium.Env, seed: int) -> None:
        self.env = env
        self.observation = env.reset(seed=seed)[0]
        self.score, self.length = 0.0, 0

    def restart(self) -> tuple[float, int]:
        """Begins another episode. Gives the return and the length of the last."""
        ended = self.score, self.length
        self.observation, self.score, self.length = self.env.reset()[0], 0.0, 0
        return ended


class Rollouts:
    """A worker's environments. Each rollout goes on where the last one stopped.

    Gymnasium's vector environments have a fixed size, while a worker's share changes as others come and go.
    """

    def __init__(self, config: GymConfig, rng: np.random.Generator) -> None:
        self._config = config
        self._rng = rng
        self._distribution = distribution_of(config)
        self._dtype = observation_dtype(config)
        self._players: list[Player] = []

    def reserve(self, envs: int) -> None:
        """Builds environments until there are that many."""
        while len(self._players) < envs:
            self._players.append(Player(environment.build(self._config), int(self._rng.integers(2**31))))

    def collect(self, actor: Actor, envs: int, steps: int) -> tuple[dict[str, np.ndarray], list[tuple[float, int]]]:
        """Gives `steps * envs` samples, and the return and length of each episode that ended."""
        self.reserve(envs)
        config, distribution, players = self._config, self._distribution, self._players[:envs]
        observations = np.empty((steps + 1, envs, *config.observation_shape), self._dtype)
        heads = np.empty((steps, envs, distribution.width), np.float32)
        actions = np.empty((steps, envs, len(config.action_bounds)), distribution.dtype)
        values, rewards = np.empty((steps + 1, envs), np.float32), np.empty((steps, envs))
        ends = np.zeros((steps, envs), bool)
        cut_off: dict[tuple[int, int], np.ndarray] = {}
        episodes = []

        for t in range(steps + 1):
            observations[t] = [player.observation for player in players]
            self._require_finite("an observation", observations[t])
            head, values[t] = actor(observations[t])
            if t == steps:
                break
            heads[t], actions[t] = head, distribution.choose(head, self._rng)
            commands = as_commands(distribution.for_env(actions[t]), players[0].env.action_space)
            for i, player in enumerate(players):
                player.observation, reward, terminated, truncated, _ = player.env.step(commands[i])
                rewards[t, i] = reward = float(reward)
                player.score += reward
                player.length += 1
                if terminated or truncated:
                    ends[t, i] = True
                    if not terminated:  # A copy, since an environment may reuse its array in `reset`.
                        cut_off[t, i] = np.array(player.observation, self._dtype)
                    episodes.append(player.restart())
        self._require_finite("a reward", rewards)

        # After a real ending nothing follows. After a time limit the task would have gone on from its last observation.
        next_values = np.where(ends, 0, values[1:])
        if cut_off:
            self._require_finite("an observation", last := np.stack(list(cut_off.values())))
            next_values[tuple(zip(*cut_off, strict=True))] = actor(last)[1]
        advantages = generalised_advantages(rewards, values[:-1], next_values, config.gamma, config.gae_lambda, ends)
        samples = {
            "observations": observations[:-1],
            "old_heads": heads,
            "actions": actions,
            "advantages": advantages.astype(np.float32),
            "returns": (advantages + values[:-1]).astype(np.float32),
        }
        return {name: array.reshape(steps * envs, *array.shape[2:]) for name, array in samples.items()}, episodes

    def close(self) -> None:
        for player in self._players:
            player.env.close()

    def _require_finite(self, what: str, array: np.ndarray) -> None:
        if array.dtype != np.uint8 and not np.isfinite(array).all():
            raise UserError(f"{self._config.env_name} gave {what} that is NaN or infinite")


def as_commands(actions: np.ndarray, space: gymnasium.Space) -> Any:
    """A batch of actions in the space's own type. A single choice is a plain int, which is the quickest to check."""
    return actions.tolist() if isinstance(space, gymnasium.spaces.Discrete) else actions.astype(space.dtype)
