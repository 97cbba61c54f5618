"""Any of UNREAL's worlds, as the agent meets it."""

from typing import NamedTuple

import gymnasium
import numpy as np

from tfdist.envs import doom, lab
from tfdist.envs.making import make_env
from tfdist.errors import UserError
from tfdist.unreal import frames
from tfdist.unreal.config import AgentSettings

MAZE = "tfdist/Maze-v0"


class Observation(NamedTuple):
    """A float32 frame with the action and the raw reward that led to it. Both are 0 at the start of an episode."""

    frame: np.ndarray
    action: int = 0
    reward: float = 0.0

    def action_reward(self, num_actions: int, clip: bool) -> np.ndarray:
        """The LSTM's extra input."""
        row = np.zeros(num_actions + 1, np.float32)
        row[self.action] = 1
        row[-1] = clipped(self.reward) if clip else self.reward
        return row


def clipped(reward: float) -> float:
    """The reward, limited to [-1, 1]."""
    return max(-1.0, min(1.0, reward))


class Environment:
    """Repeats actions, makes frames and keeps the score. The caller resets it before a step and after a terminal.

    Attributes:
        observation: What the agent sees now.
        picture: The same at the environment's own size.
        score: The game's return so far in this episode, never clipped.
    """

    observation: Observation
    picture: np.ndarray

    def __init__(self, settings: AgentSettings, seed: int | None = None) -> None:
        self._env, self._repeat = _open(settings)
        self._seed = seed
        self.score = 0.0
        try:
            self._read = frames.picture_reader(self._env.observation_space, settings.env_name)
            self._first_action, self.num_actions = _actions(self._env.action_space, settings)
        except UserError:
            self.close()
            raise

    def reset(self) -> None:
        """Starts an episode."""
        self.picture = self._read(self._env.reset(seed=self._seed)[0])
        self.observation = Observation(frames.preprocess(self.picture))
        self._seed, self.score = None, 0.0

    def step(self, action: int) -> bool:
        """Takes one agent step. Returns whether the episode has ended, for whatever reason."""
        total = 0.0
        for _ in range(self._repeat):
            observation, reward, terminated, truncated, info = self._env.step(self._first_action + action)
            total += float(reward)
            self.score += info["score"] if isinstance(self._env, doom.DoomEnv) else float(reward)
            if terminated or truncated:
                break
        self.picture = self._read(observation)
        self.observation = Observation(frames.preprocess(self.picture), action, total)
        return bool(terminated or truncated)

    def close(self) -> None:
        """Stops the simulator."""
        self._env.close()


def _open(settings: AgentSettings) -> tuple[gymnasium.Env, int]:
    """The environment, and how often to repeat an action on it."""
    name = MAZE if settings.env_type == "maze" else settings.env_name
    repeat = settings.action_repeat or (1 if name.endswith(MAZE) else 4)
    if settings.env_type != "lab" and doom.is_doom(name):
        return doom.DoomEnv(name, repeat, settings.health_reward), 1
    if settings.health_reward:
        raise UserError(f"--health_reward is for ViZDoom, which {name} is not. Add --nohealth_reward.")
    if settings.env_type == "lab":
        by_size = (key for key, actions in lab.ACTION_SETS.items() if len(actions) == settings.num_actions)
        return lab.LabEnv(name, settings.lab_actions or next(by_size, "six"), repeat), 1
    return make_env(name, num_actions=None if settings.env_type == "maze" else settings.num_actions), repeat


def _actions(space: gymnasium.Space, settings: AgentSettings) -> tuple[int, int]:
    name = "the maze" if settings.env_type == "maze" else settings.env_name
    if not isinstance(space, gymnasium.spaces.Discrete):
        raise UserError(f"UNREAL chooses among discrete actions, but those of {name} are {space}")
    if settings.num_actions not in (None, space.n):
        raise UserError(
            f"the network has {settings.num_actions} actions, but {name} has {space.n}. "
            "Name the environment that it was trained on with --env_type and --env_name."
        )
    return int(space.start), int(space.n)
