"""`tfdist visualize`: the first convolution's filters."""

from pathlib import Path
from typing import Any

import numpy as np

from tfdist.console import show
from tfdist.errors import UserError
from tfdist.settings import Sources
from tfdist.unreal.config import VisualizeConfig
from tfdist.unreal.network import names
from tfdist.unreal.viewers import common

_INCHES = (12, 6)


def main(sources: Sources[VisualizeConfig]) -> None:
    """Shows the figure, or writes it to `output`."""
    config = sources.resolve()
    if not config.output and not common.has_screen():
        raise UserError("there is no screen for a window. Add --output=filters.png.")
    kernel = common.load_viewed(sources).weights[names("base_conv", "base_conv1")[0]]
    if not config.output:
        pyplot = common.import_extra("matplotlib.pyplot")
        draw_filters(pyplot.figure(figsize=_INCHES), kernel)
        pyplot.show()
        return
    figure = common.import_extra("matplotlib.figure").Figure(figsize=_INCHES)
    draw_filters(figure, kernel)
    path = Path(config.output).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise UserError(f"cannot write {path}: {error}") from None
    show(f"Wrote {path}.")


def draw_filters(figure: Any, kernel: np.ndarray) -> None:
    """One grey tile for each input channel (row) and filter (column), each scaled by itself."""
    figure.set_layout_engine("constrained")
    for (channel, index), axes in np.ndenumerate(figure.subplots(*kernel.shape[2:])):
        axes.imshow(kernel[:, :, channel, index], cmap="gray", interpolation="nearest")
        axes.set(title=f"{channel},{index}", xticks=[], yticks=[])
