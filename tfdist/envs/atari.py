"""The frames of Atari games."""

from typing import Any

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


def can_idle(env: gymnasium.Env) -> bool:
    """Whether this is an Atari game whose first action does nothing. In a few, such as Backgammon, it is FIRE."""
    return env.has_wrapper_attr("ale") and env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
