"""UNREAL's 7x7 maze, seen from above."""

from typing import Any

import gymnasium
import numpy as np

_PLAN = (
    "..#...G",
    "..#.###",
    "S.#...#",
    "..###..",
    "..#.#..",
    "..#....",
    ".....##",
)
_CELL = 12
_MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
_CELLS = {(row, column): mark for row, line in enumerate(_PLAN) for column, mark in enumerate(line)}
_START = next(place for place, mark in _CELLS.items() if mark == "S")


class MazeEnv(gymnasium.Env):
    """Walk 20 cells to a goal that is not drawn.

    The actions are up, down, left and right. Walls are red and the agent is green. A move into a wall or off the grid
    pays -1 and goes nowhere; the goal pays +1 and ends the episode. There is no time limit and no chance.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self._walls = np.zeros((len(_PLAN) * _CELL, len(_PLAN) * _CELL, 3), np.uint8)
        for place, mark in _CELLS.items():
            _cell(self._walls, place)[..., 0] = 255 * (mark == "#")
        self._place = _START
        self.observation_space = gymnasium.spaces.Box(0, 255, self._walls.shape, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(len(_MOVES))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._place = _START
        return self._image(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        if not 0 <= action < len(_MOVES):
            raise ValueError(f"the maze's actions are 0 to {len(_MOVES) - 1}, not {action}")
        target = (self._place[0] + _MOVES[action][0], self._place[1] + _MOVES[action][1])
        mark = _CELLS.get(target, "#")
        if mark != "#":
            self._place = target
        return self._image(), {"#": -1.0, "G": 1.0}.get(mark, 0.0), mark == "G", False, {}

    def render(self) -> Any:
        return self._image() if self.render_mode else None

    def _image(self) -> np.ndarray:
        image = self._walls.copy()
        _cell(image, self._place)[..., 1] = 255
        return image


def _cell(image: np.ndarray, place: tuple[int, int]) -> np.ndarray:
    row, column = place
    return image[row * _CELL : (row + 1) * _CELL, column * _CELL : (column + 1) * _CELL]
