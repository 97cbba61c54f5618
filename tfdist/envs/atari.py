"""The frames, action repeat, random starts and life rule of asynchronous Q-learning, as gymnasium wrappers."""

from typing import Any, SupportsFloat

import cv2
import gymnasium
import numpy as np
from PIL import Image

_UNSEEN = 255  # No Atari colour is this bright.


def to_grey(rgb: np.ndarray) -> np.ndarray:
    """The luminance of [..., 3] pixels. Trained weights depend on its being truncated from float64."""
    return (0.2126 * rgb[..., 0] + 0.7152 * rgb[..., 1] + 0.0722 * rgb[..., 2]).astype(np.uint8)


def resize(grey: np.ndarray, height: int, width: int, resize_filter: str) -> np.ndarray:
    """Bilinear resizing. The filter "pillow" is antialiased, as SciPy's `imresize` was; "opencv" is not."""
    if resize_filter == "pillow":
        return np.asarray(Image.fromarray(grey).resize((width, height), Image.Resampling.BILINEAR))
    return cv2.resize(grey, (width, height))


class GreyScreen(gymnasium.ObservationWrapper):
    """Observes `to_grey` of an Atari screen, whatever the wrapped game observes.

    The emulator draws with a palette of 128 colours, so a table lookup replaces the RGB picture and the arithmetic.
    ale-py does not expose the palette; the table learns each colour from the first RGB picture that shows it.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._ale = env.get_wrapper_attr("ale")
        self._greys = np.full(256, _UNSEEN, np.uint8)
        self.observation_space = gymnasium.spaces.Box(0, 255, self._ale.getScreenDims(), np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        colours = self._ale.getScreen()
        grey = cv2.LUT(colours, self._greys)
        if grey.max() == _UNSEEN:
            grey = self._greys[colours] = to_grey(self._ale.getScreenRGB())
        return grey


class GameRules(gymnasium.Wrapper):
    """Action repeat, random starts and, where `info` has "lives", an episode for each life.

    Every step's `info` gains "score", the reward without the penalty, and "game_over".
    """

    def __init__(self, env: gymnasium.Env, *, action_repeat: int, random_start: int, episodic_lives: bool) -> None:
        """Wraps `env`.

        Args:
            env: An environment whose first action does nothing, if `random_start` is not 0.
            action_repeat: Steps of `env` per step, with their rewards summed.
            random_start: An episode begins with 1 to this many steps of the first action.
            episodic_lives: A lost life costs 1 and ends the episode. `reset` then carries on with the same game.
        """
        super().__init__(env)
        self._action_repeat = action_repeat
        self._random_start = random_start
        self._episodic_lives = episodic_lives
        self._rng = np.random.default_rng()
        self._observation: Any = None
        self._info: dict[str, Any] = {}
        self._game_over = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])  # Apart from the stream that `env` makes of the same seed.
        if self._game_over or seed is not None or not self._episodic_lives:
            self._observation, self._info = self.env.reset(seed=seed, options=options)
        for _ in range(self._random_start and self._rng.integers(self._random_start) + 1):
            self._observation, _, terminated, truncated, self._info = self.env.step(0)
            if terminated or truncated:
                self._observation, self._info = self.env.reset(options=options)
        self._game_over = False
        return self._observation, self._info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        lives = self._info.get("lives", 0)
        score = 0.0
        for _ in range(self._action_repeat):
            self._observation, reward, terminated, truncated, self._info = self.env.step(action)
            score += float(reward)
            life_lost = self._episodic_lives and self._info.get("lives", lives) < lives
            if terminated or truncated or life_lost:
                break
        self._game_over = terminated or truncated or (life_lost and self._info["lives"] == 0)
        info = {**self._info, "score": score, "game_over": self._game_over}
        return self._observation, score - life_lost, terminated or life_lost, truncated, info
