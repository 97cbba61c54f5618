"""The frames of Atari games."""

import math
from typing import Any, SupportsFloat

import cv2
import gymnasium
import numpy as np
from PIL import Image

FRAME_SKIP, FRAME_SIZE = 4, (84, 84)
_UNSEEN = 255  # No Atari colour is this bright.


def to_grey(rgb: np.ndarray) -> np.ndarray:
    """The luminance of [..., 3] pixels. Trained weights depend on its being truncated from float64."""
    return luminance(rgb).astype(np.uint8)


def luminance(rgb: Any) -> Any:
    """Of an array or a tensor, before it is truncated."""
    return 0.2126 * rgb[..., 0] + 0.7152 * rgb[..., 1] + 0.0722 * rgb[..., 2]


def resize(grey: np.ndarray, height: int, width: int, resize_filter: str) -> np.ndarray:
    """Bilinear resizing. The filter "pillow" is antialiased, as SciPy's `imresize` was; "opencv" is not."""
    if resize_filter == "pillow":
        return np.asarray(Image.fromarray(grey).resize((width, height), Image.Resampling.BILINEAR))
    return cv2.resize(grey, (width, height))


class GreyScreen(gymnasium.ObservationWrapper):
    """Observes `to_grey` of an Atari screen, whatever the wrapped game observes.

    The emulator draws with a palette of 128 colours, so a table lookup replaces the RGB image and the arithmetic.
    ale-py does not expose the palette; the table learns each colour from the first RGB image that shows it.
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


class StandardFrames(gymnasium.Wrapper):
    """The frames of Mnih et al. (2015), which equal those of Gymnasium's `AtariPreprocessing` and cost less.

    An action is held for `skip` frames. The brighter of the last two is observed, since sprites flicker: in grey, and
    resized by area. A game starts with 1 to `noop_max` frames of no action.
    """

    def __init__(self, env: gymnasium.Env, skip: int, size: tuple[int, int], noop_max: int) -> None:
        super().__init__(env)
        self._ale = env.get_wrapper_attr("ale")
        self._skip, self._noop_max = skip, noop_max if can_idle(env) else 0
        is_continuous = isinstance(env.action_space, gymnasium.spaces.Box)
        self._noop: Any = np.zeros(3, np.float32) if is_continuous else 0  # The stick is centred, and nothing fires.
        height, width = self._ale.getScreenDims()
        # Shrinking makes each band of a frame's rows from one band of the screen's, and few bands change in a step.
        self._bands = math.gcd(height, size[0]) if size[0] <= height and size[1] <= width else 1
        self._screen, self._frame = np.zeros((height, width), np.uint8), np.zeros(size, np.uint8)
        self.observation_space = gymnasium.spaces.Box(0, 255, size, np.uint8)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        for _ in range(self._noop_max and self.np_random.integers(1, self._noop_max + 1)):
            _, _, terminated, truncated, info = self.env.step(self._noop)
            if terminated or truncated:
                _, info = self.env.reset(options=options)
        return self._resized(self._ale.getScreenGrayscale()), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total, previous = 0.0, None
        for frame in range(self._skip):
            if 0 < frame == self._skip - 1:
                previous = self._ale.getScreenGrayscale()
            _, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        screen = self._ale.getScreenGrayscale()
        if previous is not None:
            np.maximum(screen, previous, out=screen)
        return self._resized(screen), total, terminated, truncated, info

    def _resized(self, screen: np.ndarray) -> np.ndarray:
        changed = (screen != self._screen).reshape(self._bands, -1).any(axis=1).nonzero()[0]
        self._screen, self._frame = screen, self._frame.copy()
        if len(changed):
            height, width = self._frame.shape
            rows = screen.reshape(self._bands, -1)[changed].reshape(-1, screen.shape[1])
            rows = cv2.resize(rows, (width, height // self._bands * len(changed)), interpolation=cv2.INTER_AREA)
            self._frame.reshape(self._bands, -1)[changed] = rows.reshape(len(changed), -1)
        return self._frame


def can_idle(env: gymnasium.Env) -> bool:
    """Whether this is an Atari game whose first action does nothing. In a few, such as Backgammon, it is FIRE."""
    return env.has_wrapper_attr("ale") and env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
