"""The maze."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from tfdist.envs.games.maze import MazeEnv

WALL_COLUMNS = [{2}, {2, 4, 5, 6}, {2, 6}, {2, 3, 4}, {2, 4}, {2}, {5, 6}]


def cells(picture, channel):
    return {(int(x), int(y)) for y, x in np.argwhere(picture[::12, ::12, channel])}


def test_follows_the_gymnasium_api():
    check_env(gymnasium.make("tfdist:tfdist/Maze-v0").unwrapped)


def test_first_picture():
    picture, _ = MazeEnv().reset()
    assert cells(picture, 0) == {(x, y) for y, columns in enumerate(WALL_COLUMNS) for x in columns}
    assert cells(picture, 1) == {(0, 2)}
    assert picture.sum(axis=(0, 1)).tolist() == [15 * 144 * 255, 144 * 255, 0]


def test_the_shortest_path_has_20_moves_and_scores_1():
    maze, seen, paths = MazeEnv(), set(), [[]]
    for path in paths:
        maze.reset()
        steps = [maze.step(action) for action in path]
        if steps and steps[-1][2]:
            break
        if (place := steps[-1][0].tobytes() if steps else b"") not in seen:
            seen.add(place)
            paths += [[*path, action] for action in range(4)]
    assert [reward for _, reward, *_ in steps] == [0] * 19 + [1]


@given(st.lists(st.integers(0, 3), max_size=40))
def test_a_move_costs_1_exactly_when_it_is_blocked(actions):
    maze, (x, y) = MazeEnv(), (0, 2)
    maze.reset()
    for action in actions:
        to_x, to_y = x + (action == 3) - (action == 2), y + (action == 1) - (action == 0)
        free = 0 <= to_x < 7 and 0 <= to_y < 7 and to_x not in WALL_COLUMNS[to_y]
        x, y = (to_x, to_y) if free else (x, y)
        picture, reward, ended, truncated, _ = maze.step(action)
        assert cells(picture, 1) == {(x, y)}
        assert (reward, ended, truncated) == (((x, y) == (6, 0)) - (not free), (x, y) == (6, 0), False)


@pytest.mark.parametrize("action", [-1, 4])
def test_refuses_an_unknown_action(action):
    with pytest.raises(ValueError, match="0 to 3"):
        MazeEnv().step(action)
