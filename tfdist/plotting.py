"""The file of a `--plot` flag."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfdist.errors import UserError

_LEGEND_COLUMNS = 120
_MOST_LINES = 12  # Of one label.


class PlotFile:
    """A matplotlib figure for one file. The path and the install are checked at once, before any work is done."""

    def __init__(self, path: str, inches: tuple[float, float]) -> None:
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise UserError('--plot needs matplotlib: run pip install ".[plot]" in the tfdist folder.') from None
        self._path = Path(path).expanduser()
        self.figure = Figure(figsize=inches, layout="constrained")
        if self._path.suffix[1:].lower() not in self.figure.canvas.get_supported_filetypes():
            raise UserError(f"--plot={path}: the name must end in an image format, such as .png, .svg or .pdf.")
        if not self._path.parent.is_dir():
            raise UserError(f"--plot={path}: there is no folder {self._path.parent}.")

    def add_legend(self, entries: Mapping[str, Any]) -> None:
        """Names the lines below the axes. Labels are wrapped to the figure's width, and it grows by their height."""
        width, height = self.figure.get_size_inches()
        for columns in range(_LEGEND_COLUMNS, 0, -10):
            self.figure.legends.clear()
            labels = [textwrap.fill(label, columns, break_on_hyphens=False, max_lines=_MOST_LINES) for label in entries]
            plain = [label.replace("$", r"\$") for label in labels]  # Or it would be read as mathematics.
            legend = self.figure.legend(
                entries.values(), plain, loc="outside lower center", fontsize="small", frameon=False
            )
            box = legend.get_window_extent()
            if box.width / self.figure.dpi < 0.95 * width:
                break
        self.figure.set_size_inches(width, height + box.height / self.figure.dpi)

    def write(self, dpi: int) -> None:
        """Saves the figure."""
        try:
            self.figure.savefig(self._path, dpi=dpi)
        except OSError as error:
            raise UserError(f"cannot write {self._path}: {error.strerror}") from None
