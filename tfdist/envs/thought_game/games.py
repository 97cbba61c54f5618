"""Many thought games that are stepped together, and a single one as a Gymnasium environment.

The stand-in for StarCraft II is the thought game with noise, and with the real game's inputs and actions. It lets
anyone run a transfer, but says nothing about how a policy would fare in the real game.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import gymnasium
import numpy as np

from tfdist.envs.starcraft import spaces
from tfdist.envs.starcraft.settings import RESOLUTION, StarCraftSettings
from tfdist.envs.thought_game import rules
from tfdist.errors import UserError

_ALL_MINERALS = 10_050  # No count of the thought game is larger.
_LOOPS_PER_STEP = 180  # The real game's default limit is then about the thought game's.
_CELLS = 5
_FAILED_ACTION = 0.1  # This and the next two are the stand-in's noise in each step.
_STRAY_MARINE = 0.1
_MOST_MINERALS_LOST = 5
_BUILDINGS_OBSERVED = {rules.GATEWAY: 8, rules.PYLON: 9, rules.ASSIMILATOR: 10, rules.CORE: 11}
# What each action does at once and one step later, in the thought game's terms.
_NOW = np.array([*range(10), rules.NOTHING, rules.NOTHING, rules.NOTHING, rules.ATTACK, rules.ATTACK])
_LATER = np.array([rules.NOTHING] * 10 + [rules.ATTACK, rules.RETREAT] + [rules.NOTHING] * 3)
_VISIBLE, _SELF, _ENEMY = 2, 1, 4
_ALL_INPUTS = ("obs", "obs_add", "obs_map")


class Games:
    """Games at one level. A game that is over ignores its action and keeps its last observation.

    Attributes:
        states: One `rules.STATE` record a game.
        observations: [games, 20], overwritten by each step.
    """

    def __init__(self, count: int, difficulty: int = 1, max_distance: int = 5, max_agent_steps: int = 100) -> None:
        limits = {
            "difficulty": (difficulty, 1),
            "max_distance": (max_distance, 2),
            "max_agent_steps": (max_agent_steps, 2),
        }
        for name, (value, least) in limits.items():
            if not isinstance(value, int | np.integer) or not least <= value < 2**31:
                raise UserError(f"{name}={value!r}: must be a whole number of at least {least}")
        self._difficulty, self._max_distance, self._max_steps = int(difficulty), int(max_distance), int(max_agent_steps)
        self.states, self.observations = rules.opening(count, max_distance)

    @property
    def over(self) -> np.ndarray:
        return self.states["over"] != 0

    @property
    def results(self) -> np.ndarray:
        """1 for a win, -1 for a loss, 0 for a draw or a game in progress. It is also the last action's reward."""
        return self.states["result"]

    @property
    def lengths(self) -> np.ndarray:
        return self.states["time"]

    def reset(self, rows: np.ndarray) -> None:
        """Begins new games in these rows."""
        self.states[rows], self.observations[rows] = rules.opening(len(rows), self._max_distance)

    def observe(self) -> dict[str, np.ndarray]:
        """The network's inputs, by name."""
        return {"obs": self.observations.copy()}

    def step(self, actions: np.ndarray) -> None:
        """Takes one action in each game."""
        actions = np.ascontiguousarray(actions, np.int64)
        if actions.shape != self.states.shape or actions.min() < 0 or actions.max() >= rules.NUM_ACTIONS:
            raise ValueError(f"expected {len(self.states)} action(s) from 0 to 9, got {actions}")
        rules.step(self.states, actions, self.observations, self._difficulty, self._max_distance, self._max_steps)


class StandInGames(Games):
    """Many stand-in games, stepped together. A game that is over ignores its action.

    Args:
        count: How many.
        draw: Gives one uniform number a game, for the noise.
        difficulty: The thought game's level.
        max_steps: Actions after which a game is a draw.
        inputs: Those that `observe` gives.
    """

    def __init__(
        self,
        count: int,
        draw: Callable[[], np.ndarray],
        difficulty: int,
        max_steps: int,
        inputs: Collection[str] = _ALL_INPUTS,
    ) -> None:
        super().__init__(count, difficulty, _CELLS, max_steps + 1)
        self._inputs = inputs
        self._draw = draw
        self._queued = np.full(count, rules.NOTHING)
        self._raiding = np.zeros(count, bool)

    def reset(self, rows: np.ndarray) -> None:
        super().reset(rows)
        self._queued[rows], self._raiding[rows] = rules.NOTHING, False

    def step(self, actions: np.ndarray) -> None:
        """Takes one of the fifteen actions in each game."""
        states, live = self.states, ~self.over
        actions = np.where(live & (self._draw() >= _FAILED_ACTION), actions, rules.NOTHING)

        arrived = live & (self._queued != rules.NOTHING) & (states["zealots"] + states["stalkers"] > 0)
        states["order"][arrived] = self._queued[arrived]
        self._queued = _LATER[actions]
        # A raid on the expansion is an attack that halts one cell short of the enemy's base.
        self._raiding &= ~arrived & (_NOW[actions] < rules.ATTACK)
        self._raiding |= actions == spaces.ATTACK_EXPANSION
        halted = self._raiding & (states["cell"] >= _CELLS - 2)
        states["order"][halted] = rules.NOTHING

        short = states["gas_workers"] < 3 * states["buildings"][:, rules.ASSIMILATOR]
        moved = (actions == spaces.FILL_GAS) & short & (states["mineral_workers"] > 0)
        states["mineral_workers"] -= moved
        states["gas_workers"] += moved

        lost = np.minimum((self._draw() * (_MOST_MINERALS_LOST + 1)).astype(np.int32) * live, states["minerals"])
        states["minerals"] -= lost
        states["marines"] += live & (self._draw() < _STRAY_MARINE)
        super().step(np.where(halted & (actions == spaces.ATTACK_EXPANSION), rules.NOTHING, _NOW[actions]))

    def observe(self) -> spaces.Observation:
        """The inputs of every game, counted as the real agent counts them."""
        states, obs = self.states, self.observations.copy()
        sites = states["sites"].max()
        kinds = np.where(np.arange(sites) < states["sites"][:, None], states["site_kind"][:, :sites], rules.NOTHING)
        for building, index in _BUILDINGS_OBSERVED.items():
            obs[:, index] += (kinds == building).sum(axis=1)
        assimilators = obs[:, _BUILDINGS_OBSERVED[rules.ASSIMILATOR]]
        obs[:, 14] = obs[:, 1] + obs[:, 2]  # The columns are those of `rules._observe`.
        obs[:, 2] *= np.select([assimilators == 1, assimilators == 2], [2, 1])  # See `GameView.gases`.
        obs[:, 15] = obs[:, 16] + obs[:, 3]
        loops = np.minimum(_LOOPS_PER_STEP * states["time"], spaces.LARGEST_COUNT)
        added = [np.full(len(obs), self._difficulty), loops, 2 * obs[:, 7], obs[:, 14]]
        inputs = {"obs": obs, "obs_add": np.stack(added, axis=1).astype(np.float32)}
        return {name: self._minimap() if name == "obs_map" else inputs[name] for name in self._inputs}

    def _minimap(self) -> np.ndarray:
        """Draws each cell as a strip of flat ground, visible near the base or the army, and each army as a bar."""
        states = self.states[:, None, None]
        rows, columns = np.arange(RESOLUTION)[:, None], np.arange(RESOLUTION) * _CELLS // RESOLUTION
        own, enemy = states["cell"], states["enemy_cell"]
        fighters, marines = states["zealots"] + states["stalkers"], states["marines"]
        seen = np.broadcast_to((columns == 0) | (abs(columns - own) <= 1), (len(states), RESOLUTION, RESOLUTION))
        ours = (columns == own) & (rows < fighters)
        theirs = (columns == enemy) & (rows >= RESOLUTION - marines) & seen
        return spaces.minimap_image(
            np.full(seen.shape, 255), _VISIBLE * seen, np.select([ours, theirs], [_SELF, _ENEMY])
        )


class _OneGame(gymnasium.Env[Any, Any]):
    """A batch of one game as a Gymnasium environment. A win pays 1 and a loss -1. A draw is a truncation."""

    def __init__(self, games: Games, render_mode: None) -> None:
        if render_mode is not None:
            raise ValueError("the thought game has no images")
        self._games = games

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._games.reset(np.arange(1))
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._games.over[0]:
            raise gymnasium.error.ResetNeeded("the game is over: call reset")
        self._games.step(np.reshape(action, 1))
        result, over = int(self._games.results[0]), bool(self._games.over[0])
        return self._observe(), float(result), result != 0, over and result == 0, {}

    def _observe(self) -> Any:
        inputs = {name: array[0] for name, array in self._games.observe().items()}
        return inputs if isinstance(self.observation_space, gymnasium.spaces.Dict) else inputs["obs"]


class ThoughtGameEnv(_OneGame):
    """`tfdist/ThoughtGame-v0`. It observes 20 raw counts, has no chance, and allows `max_agent_steps` - 1 actions."""

    def __init__(
        self, difficulty: int = 1, max_distance: int = 5, max_agent_steps: int = 100, render_mode: None = None
    ) -> None:
        super().__init__(Games(1, difficulty, max_distance, max_agent_steps), render_mode)
        self.observation_space = gymnasium.spaces.Box(0, _ALL_MINERALS, (rules.OBSERVATION_SIZE,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(rules.NUM_ACTIONS)


class StandInEnv(_OneGame):
    """`tfdist/StarCraftStandIn-v0`. It has the real game's spaces, and is drawn after `max_agent_steps` game loops."""

    def __init__(self, difficulty: int | str = 7, max_agent_steps: int = 18_000, render_mode: None = None) -> None:
        level = StarCraftSettings(difficulty=str(difficulty), max_agent_steps=max_agent_steps).level
        steps = steps_in(max_agent_steps)
        super().__init__(StandInGames(1, lambda: self.np_random.random(1), level, steps), render_mode)
        self.observation_space, self.action_space = spaces.observation_space(), spaces.action_space()

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        spaces.require_action(action)
        return super().step(action)


def steps_in(game_loops: int) -> int:
    """How many of the stand-in's steps a limit in game loops allows."""
    return math.ceil(game_loops / _LOOPS_PER_STEP)
