"""The picture that `tfdist display` shows for one step."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

SIZE = (440, 400)
VALUE_HISTORY = 100
_WHITE, _GREY, _BLUE, _PINK = (255, 255, 255), (96, 96, 96), (128, 128, 255), (255, 192, 192)
_BOX = 100
_BAR_PITCH = 20
_MAX_BARS_HEIGHT = 220


@dataclasses.dataclass(frozen=True)
class PanelContents:
    """What there is to show. A head that the network lacks is None.

    Attributes:
        frame: The frame after the step, from 0 to 255.
        values: The latest value estimates, oldest first.
        pixel_control: The pixel change, and the Q values of the chosen action.
        reward_prediction: The predicted chances of a zero, positive and negative reward, and the class that came.
    """

    frame: np.ndarray
    score: float
    probabilities: np.ndarray
    values: Sequence[float]
    pixel_control: tuple[np.ndarray, np.ndarray] | None = None
    reward_prediction: tuple[np.ndarray, int] | None = None


def draw(view: PanelContents) -> np.ndarray:
    """Draws each panel where the original does, and returns the picture as uint8 RGB."""
    canvas = Image.new("RGB", SIZE)
    pen = ImageDraw.Draw(canvas)

    def label(text: str, centre: int, top: int) -> None:
        pen.text((centre, top), text, _WHITE, anchor="ma", font_size=13)

    def image(text: str, pixels: np.ndarray, left: int, top: int) -> None:
        picture = Image.fromarray(np.rint(pixels).astype(np.uint8))
        canvas.paste(picture, (left, top))
        pen.rectangle((left - 1, top - 1, left + picture.width, top + picture.height), outline=_GREY)
        label(text, left + picture.width // 2, 97)

    image("input", view.frame, 8, 8)
    if view.pixel_control is not None:
        change, q = view.pixel_control
        image("PC", _enlarged(change * 3.0), 112, 12)
        image("PC Q", _enlarged(q * 0.4), 212, 12)
    pen.text((310, 10), f"REWARD: {round(view.score, 2):.10g}", _WHITE, font_size=13)

    pitch = min(_BAR_PITCH, max(1, _MAX_BARS_HEIGHT // len(view.probabilities)))  # Eighteen actions must fit too.
    for action, probability in enumerate(view.probabilities):
        _bar(pen, 10, 150 + action * pitch, probability, max(1, pitch // 2), _WHITE)
    label("PI", 60, 130)

    _value_plot(pen, view.values, 150, 150)
    label("V", 200, 130)
    label(f"{view.values[-1]:.3g}", 200, 255)

    if view.reward_prediction is not None:
        chances, actual = view.reward_prediction
        for kind, (sign, chance) in enumerate(zip("0+-", chances, strict=True)):
            label(sign, 300, 146 + kind * _BAR_PITCH)
            _bar(pen, 310, 150 + kind * _BAR_PITCH, chance, _BAR_PITCH // 2, _PINK if kind == actual else _WHITE)
        label("RP", 360, 130)
    return np.asarray(canvas)


def _enlarged(cells: np.ndarray) -> np.ndarray:
    return 255 * cells.clip(0, 1).repeat(4, axis=0).repeat(4, axis=1)


def _bar(pen: ImageDraw.ImageDraw, left: int, top: int, share: float, height: int, colour: tuple[int, ...]) -> None:
    pen.rectangle((left, top, left + max(0, round(_BOX * share) - 1), top + height - 1), colour)


def _value_plot(pen: ImageDraw.ImageDraw, values: Sequence[float], left: int, top: int) -> None:
    pen.rectangle((left, top, left + _BOX, top + _BOX), outline=_WHITE)
    low, high = min(values), max(values)
    heights = [(value - low) / (high - low) if high > low else 0.5 for value in values]
    pen.line([(left + x, top + _BOX * (1 - height)) for x, height in enumerate(heights)], _BLUE)
