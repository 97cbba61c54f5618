"""The shape of the network's frames, and the change between two frames."""

import cv2
import numpy as np

SHAPE = (84, 84, 3)
CELLS = (20, 20)


def pixel_change(frame_tm1: np.ndarray, frame_t: np.ndarray) -> np.ndarray:
    """The mean absolute change, from 0 to 1, in each 4x4 cell of the central 80x80 pixels."""
    cells = cv2.resize(cv2.absdiff(frame_t[2:-2, 2:-2], frame_tm1[2:-2, 2:-2]), CELLS, interpolation=cv2.INTER_AREA)
    return cells @ np.full(3, 1 / (3 * 255), np.float32)
