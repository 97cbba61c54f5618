"""What each trainer took for an image before they shared `images.image_layout`. Runs of that time keep these rules."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from tfdist.envs.images import Layout, find_images


def async_q(env: gymnasium.Env) -> Layout | None:
    """Any bounded grid, scaled by its bounds. Of several: `screen`, else the first. Tuples were flattened."""

    def rule(box: Box, _: int) -> Layout | None:
        return _colour_image(box, 20, float(box.low.min()), float(box.high.max())) if box.is_bounded() else None

    layouts = [layout for layout in find_images(env, rule) if all(isinstance(key, str) for key in layout.keys)]
    return min(layouts, key=lambda layout: layout.keys[-1:] != ("screen",), default=None)


def unreal(box: Box, _: int) -> Layout | None:
    """Any grid within 0 to 255, scaled only if it ends at 1."""
    if box.low.min() < 0 or box.high.max() > 255:
        return None
    return _colour_image(box, 5, 0, 1 if box.high.max() <= 1 else 255)


def ppo(box: Box, _: int) -> Layout | None:
    """Bytes only, never scaled."""
    if box.dtype != np.uint8 or len(box.shape) not in (2, 3, 4):
        return None
    if len(box.shape) == 3 and box.shape[0] < min(box.shape[1:]):
        return Layout(0, box.shape[0], True) if min(box.shape[1:]) >= 16 else None
    frames, height, width, channels = box.shape if len(box.shape) == 4 else (0, *np.atleast_3d(box.low).shape)
    return Layout(frames, channels, False) if min(height, width) >= 16 else None


def _colour_image(box: Box, smallest_side: int, low: float, high: float) -> Layout | None:
    """One, three or four channels, of which a fourth is dropped."""
    if len(box.shape) not in (2, 3):
        return None
    shape = np.atleast_3d(box.low).shape
    channels_first = shape[2] not in (1, 3, 4)
    channels, *sides = shape if channels_first else (shape[2], *shape[:2])
    if channels not in (1, 3, 4) or min(sides) < smallest_side:
        return None
    return Layout(0, min(channels, 3), channels_first, low, high)
