"""A PettingZoo `ParallelEnv`, with a row for each of its `possible_agents`. A row is empty while its agent is away."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdist.envs.batches.rows import BatchSimulator, Outcomes
from tfdist.errors import UserError
from tfdist.process import watchdog

_PADDING = {"observation": "pad_observations_v0", "action": "pad_action_space_v0"}


class AgentsSimulator(BatchSimulator):
    """An agent's episode lasts from its joining `agents` to its ending. The game is reset when no agent is left."""

    is_game = True

    def __init__(self, env: Any, name: str) -> None:
        if not (agents := list(getattr(env, "possible_agents", ()))):
            raise UserError(f"{name} must list every agent that can ever play in possible_agents")
        super().__init__(env, name, len(agents))
        self._agents, self._rows = agents, {agent: row for row, agent in enumerate(agents)}
        self.observation_space, self.action_space = self._common_space("observation"), self._common_space("action")
        self._seen: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._present = np.zeros(len(agents), bool)  # The agents that are to take the next step.

    def reset(self, seed: int | None) -> None:
        with watchdog.timed("reset"):
            result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UserError(f"the reset of {self.name} must return (observations, infos)")
        self._present = self._listed()
        if not self._present.any():
            raise UserError(f"{self.name} has no agents after its reset, so nobody can take its first step")
        self._take(*result, self._present, self._present)
        self.playing, self.finished = self._present.copy(), np.zeros(len(self), bool)

    def step(self, actions: Sequence[Any] | np.ndarray) -> Outcomes:
        acted = self.playing
        acting = {self._agents[row]: actions[row] for row in acted.nonzero()[0].tolist()}
        with watchdog.timed("step"):
            result = self.env.step(dict(acting))
        if len(result) != 5:
            raise UserError(
                f"the step of {self.name} must return (observations, rewards, terminated, truncated, infos)"
            )
        rewards, terminated, truncated = (
            np.array([self._number(values.get(agent, 0)) if agent in acting else 0 for agent in self._agents], kind)
            for values, kind in zip(result[1:4], (float, bool, bool), strict=True)
        )
        listed = self._listed()
        terminated |= acted & ~listed & ~truncated  # It has left without a word.
        ended = terminated | truncated
        self._present = listed & ~ended
        if self._present.any() and (lingering := (listed & ended).nonzero()[0]).size:
            raise UserError(
                f"{self._agents[lingering[0]]!r} has ended, and {self.name} must then remove it from its agents. It "
                "may join again at a later step."
            )
        self._take(result[0], result[4], acted | self._present, self._present)
        self.playing, self.finished = acted & ~ended, np.full(len(self), not self._present.any())
        return rewards, terminated, truncated

    def renew(self) -> np.ndarray:
        if self.finished.all():
            self.reset(None)
            return self.playing.copy()
        begun, self.playing = self._present & ~self.playing, self._present.copy()
        return begun

    def cut(self, rows: np.ndarray) -> None:
        if (self.playing & ~rows).any():
            raise UserError(
                f"a wrapper or max_episode_steps has ended the episode of one agent of {self.name}, while others play "
                "on. Let the game end its own episodes, as by its argument max_cycles."
            )
        self.playing[:], self.finished[:] = False, True

    def seen(self, row: int) -> tuple[Any, dict[str, Any]]:
        return self._seen[row]

    def render(self, row: int) -> Any:
        return self.env.render()

    def layers(self) -> list[Any]:
        found = [self.env]
        # A game that is written in turns and converted by PettingZoo keeps that form as `aec_env`.
        while found[-1] is not self.env.unwrapped and (inner := vars(found[-1]).keys() & {"env", "aec_env"}):
            found.append(vars(found[-1])[min(inner)])
        return [*found, self.env.unwrapped]

    def _common_space(self, kind: str) -> Any:
        space_of = getattr(self.env, f"{kind}_space")
        first = self._agents[0]
        for agent in self._agents[1:]:
            if space_of(agent) != space_of(first):
                raise UserError(
                    f"one policy plays all agents of {self.name}, so they need the same {kind} space, but {first!r} "
                    f"has {space_of(first)} and {agent!r} has {space_of(agent)}. Pad them in the function that builds "
                    f"the game, as SuperSuit's {_PADDING[kind]} does."
                )
        return space_of(first)

    def _listed(self) -> np.ndarray:
        listed = np.zeros(len(self), bool)
        for agent in self.env.agents:
            if agent not in self._rows:
                raise UserError(f"{agent!r} has joined {self.name}, and must therefore be among its possible_agents")
            listed[self._rows[agent]] = True
        return listed

    def _take(self, observations: Mapping, infos: Mapping, rows: np.ndarray, needed: np.ndarray) -> None:
        """Keeps what those rows see. An agent that has ended may get no observation, and then keeps its last one."""
        for row in rows.nonzero()[0].tolist():
            if (agent := self._agents[row]) in observations:
                observation = copy.deepcopy(observations[agent])  # The game may write into the same array again.
            elif needed[row]:
                raise UserError(f"{self.name} gave no observation for {agent!r}, which is among its agents")
            else:
                observation = self._seen[row][0]
            self._seen[row] = observation, dict(infos.get(agent, {}))

    def _number(self, value: Any) -> Any:
        if (array := np.asarray(value)).size != 1 or array.dtype.kind not in "biuf":
            raise UserError(f"{self.name} gave {value!r} as an agent's reward or ending, which must be one number")
        return array.item()
