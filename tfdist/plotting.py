"""The file of a `--plot` flag."""

from pathlib import Path

from tfdist.errors import UserError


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

    def write(self, dpi: int) -> None:
        """Saves the figure."""
        try:
            self.figure.savefig(self._path, dpi=dpi)
        except OSError as error:
            raise UserError(f"cannot write {self._path}: {error.strerror}") from None
