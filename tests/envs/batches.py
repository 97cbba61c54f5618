"""One small environment, alone, as a `VectorEnv` in each autoreset mode, and as the agents of a PettingZoo game."""

import copy
import functools
from typing import ClassVar

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv


class Walk(gymnasium.Env):
    """Ends at random, or at a time limit of 5. It observes its clock and a random number, always in the same array.

    Attributes:
        masks: Where it gives the mask that forbids one of its three actions: "info", "method", "observation" or "".
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    action_space = spaces.Discrete(3)

    def __init__(self, masks="", image=False, render_mode=None):
        self.masks, self.image, self.render_mode, self.prize = masks, image, render_mode, 1.0
        self._seen = np.zeros((16, 16, 3), np.uint8) if image else np.zeros(2, np.float32)
        self.observation_space = spaces.Box(0, 255, self._seen.shape, self._seen.dtype)
        if masks == "observation":
            self.observation_space = spaces.Dict(x=self.observation_space, action_mask=spaces.MultiBinary(3))
        if masks == "method":
            self.action_masks = self._mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return self._observe({})

    def step(self, action):
        assert not self.masks or self._mask()[action]
        self.clock += 1
        terminated = bool(self.np_random.random() < 0.2)
        observation, info = self._observe({"is_success": terminated, "clock": self.clock})
        return observation, self.prize * (1 + action), terminated, self.clock == 5, info

    def render(self):
        return np.full((8, 8, 3), self.clock, np.uint8)

    def scaled_prize(self, factor):
        return factor * self.prize

    def _mask(self):
        return (np.arange(3) != self._drawn % 3).astype(np.int8)

    def _observe(self, info):
        self._drawn = int(self.np_random.integers(200))
        self._seen[..., 0], self._seen[..., 1] = self.clock, self._drawn
        if self.masks == "observation":
            return {"x": self._seen, "action_mask": self._mask()}, info
        return self._seen, info | ({"action_mask": self._mask()} if self.masks == "info" else {})


class Copied(gymnasium.ObservationWrapper):
    """For those parts of Gymnasium that keep an observation without copying it, as SAME_STEP does the final one."""

    def observation(self, observation):
        return copy.deepcopy(observation)


def vector(num_envs, mode="NextStep", kind=SyncVectorEnv, **arguments):
    options = {"context": "spawn"} if kind is AsyncVectorEnv else {}
    return kind(
        [lambda: Copied(Walk(**arguments))] * num_envs, copy=False, autoreset_mode=AutoresetMode(mode), **options
    )


four_walks = functools.partial(vector, num_envs=4)


class Relay(pettingzoo.ParallelEnv):
    """Each agent has a `Walk` of its own. Agent i joins after i steps, if anyone is left, and "never" does not."""

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    possible_agents = ("second", "first", "third", "never")
    _JOINS: ClassVar = {"first": 0, "second": 1, "third": 2}

    def __init__(self, render_mode=None, **arguments):
        self.render_mode, self.prize, self.steps_taken = render_mode, 1.0, 0
        self._seeds = {}
        self._walks = {agent: Walk(**arguments) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self._walks[agent].observation_space

    def action_space(self, agent):
        return self._walks[agent].action_space

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._seeds = {agent: seed + row for row, agent in enumerate(self.possible_agents)}
        self.agents, self._clock = [], 0
        return self._join({}, {})

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self._clock, self.steps_taken = self._clock + 1, self.steps_taken + len(actions)
        results = {agent: self._walks[agent].step(action) for agent, action in actions.items()}
        seen, rewards, terminated, truncated, infos = ({x: y[n] for x, y in results.items()} for n in range(5))
        self.agents = [agent for agent in self.agents if not (terminated[agent] or truncated[agent])]
        if self.agents:
            self._join(seen, infos)
        return seen, {agent: self.prize * reward for agent, reward in rewards.items()}, terminated, truncated, infos

    def render(self):
        return np.full((8, 8, 3), self._clock, np.uint8)

    def _join(self, observations, infos):
        for agent in (agent for agent, time in self._JOINS.items() if time == self._clock):
            self.agents.append(agent)
            observations[agent], infos[agent] = self._walks[agent].reset(seed=self._seeds.pop(agent, None))
        return observations, infos
