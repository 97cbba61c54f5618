"""One environment, the stack of its last frames, and its running episode."""

from typing import NamedTuple

import gymnasium
import numpy as np

from tfdist.async_q.config import AsyncQConfig


class Step(NamedTuple):
    """What followed an action.

    Attributes:
        state: The state that the action led to, before any new episode.
        reward: Clipped, with the penalty for a lost life.
        terminal: Nothing follows `state`. A time limit ends an episode without being terminal.
        logged_action: The action, for the report.
        logged_reward: The unclipped reward, for the report.
        episode_return: For the report, if an episode has just ended.
    """

    state: np.ndarray
    reward: float
    terminal: bool
    logged_action: int
    logged_reward: float
    episode_return: float | None


def epsilon_greedy(q: np.ndarray, epsilon: np.ndarray | float, rng: np.random.Generator) -> np.ndarray:
    """For each row of Q values, a uniform action with probability `epsilon`, or else the first best one."""
    return np.where(rng.random(len(q)) < epsilon, rng.integers(q.shape[1], size=len(q)), q.argmax(axis=1))


def fill(frame: np.ndarray, length: int) -> np.ndarray:
    """A state made of one frame."""
    return np.repeat(frame[..., None], length, axis=-1)


def slide(state: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """The state with its oldest frame dropped and `frame` added."""
    moved = np.empty_like(state)
    # Frames are interleaved, so moving the whole buffer by one element moves each frame, in a single plain copy.
    moved.reshape(-1)[:-1] = state.reshape(-1)[1:]
    moved[..., -1] = frame
    return moved


class Actor:
    """Plays episode after episode of a training environment.

    Attributes:
        state: What the next action is chosen on.
    """

    def __init__(self, game: gymnasium.Env, config: AsyncQConfig, seed: int) -> None:
        self._game = game
        self._config = config
        self._return = 0.0
        self.state = fill(game.reset(seed=seed)[0], config.history_length)

    def act(self, action: int) -> Step:
        """Takes one step, and starts a new episode if that one has ended."""
        config = self._config
        frame, reward, terminal, truncated, info = self._game.step(action)
        reached = self.state = slide(self.state, frame)
        ended = terminal or truncated
        if ended:
            first_frame, _ = self._game.reset()
            # The original never looks at a new episode's first frame, and slides on from the old episode's.
            if config.corrected:
                self.state = fill(first_frame, config.history_length)
        clipped = min(max(float(reward), config.min_reward), config.max_reward)

        action, score, counted = _as_logged(action, info["score"], ended, info["game_over"], config.corrected)
        self._return += score
        episode_return = None
        if counted:
            episode_return, self._return = self._return, 0.0
        return Step(reached, clipped, terminal, action, score, episode_return)

    def close(self) -> None:
        """Releases the environment."""
        self._game.close()


def _as_logged(action: int, score: float, ended: bool, game_over: bool, corrected: bool) -> tuple[int, float, bool]:
    """A step's action and reward in the report, and whether the report's episode ends with it.

    The original counts each life as an episode, and blanks its last step.
    """
    if corrected:
        return action, score, game_over
    return (0, 0.0, True) if ended else (action, score, False)
