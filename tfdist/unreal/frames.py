"""From an environment's pictures to the network's frames, and the change between two frames."""

from collections.abc import Callable
from typing import Any

import cv2
import gymnasium
import numpy as np

from tfdist.errors import UserError

SHAPE = (84, 84, 3)
CELLS = (20, 20)
_CHANNELS = (1, 3, 4)
_SMALLEST_SIDE = 5

cv2.setNumThreads(0)  # The frames are tiny, and every core already has a worker.


def preprocess(picture: np.ndarray) -> np.ndarray:
    """An RGB picture as a float32 frame from 0 to 255. It is cast before it is resized, so nothing is rounded."""
    picture = picture.astype(np.float32)
    return picture if picture.shape == SHAPE else cv2.resize(picture, SHAPE[:2])


def pixel_change(frame_tm1: np.ndarray, frame_t: np.ndarray) -> np.ndarray:
    """The mean absolute change, from 0 to 1, in each 4x4 cell of the central 80x80 pixels."""
    cells = cv2.resize(cv2.absdiff(frame_t[2:-2, 2:-2], frame_tm1[2:-2, 2:-2]), CELLS, interpolation=cv2.INTER_AREA)
    return cells @ np.full(3, 1 / (3 * 255), np.float32)


def picture_reader(space: gymnasium.Space, env_name: str) -> Callable[[Any], np.ndarray]:
    """The function that makes an RGB picture, from 0 to 255, of an observation in `space`.

    Grey, RGBA and channels-first images will do, as will a dictionary with exactly one image, or one colour image.
    """
    if isinstance(space, gymnasium.spaces.Dict):
        keys = [key for key, part in space.items() if _is_image(part)]
        keys = [key for key in keys if 3 in (space[key].shape or ())] or keys
        if len(keys) == 1:
            read = picture_reader(space[keys[0]], env_name)
            return lambda observation: read(observation[keys[0]])
    if not _is_image(space):
        found = f"of shape {space.shape}" if space.shape else str(space)
        raise UserError(
            f"UNREAL learns from one image, but the observations of {env_name} are {found}. Try tfdist ppo."
        )
    assert isinstance(space, gymnasium.spaces.Box)
    scale = 255 if space.high.max() <= 1 else 1

    def read_image(observation: np.ndarray) -> np.ndarray:
        image = np.atleast_3d(observation)
        if image.shape[2] not in _CHANNELS:
            image = image.transpose(1, 2, 0)
        image = image.repeat(3, axis=2) if image.shape[2] == 1 else image[..., :3]
        return np.ascontiguousarray(image if scale == 1 else image * np.float32(scale))

    return read_image


def _is_image(space: gymnasium.Space) -> bool:
    if not isinstance(space, gymnasium.spaces.Box) or space.low.min() < 0 or space.high.max() > 255:
        return False
    shape = space.shape
    if len(shape) == 3:
        shape = shape[:2] if shape[2] in _CHANNELS else shape[1:] if shape[0] in _CHANNELS else ()
    return len(shape) == 2 and min(shape) >= _SMALLEST_SIDE
