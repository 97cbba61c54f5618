"""Records RGB frames as a video file."""

import math
from pathlib import Path
from typing import Self

import numpy as np

from tfdist.errors import UserError

_CODECS = {".mp4": "libx264", ".mkv": "libx264", ".mov": "libx264", ".avi": "libx264", ".webm": "libvpx-vp9"}
_SHORTEST_SIDE = 320  # Players blur a smaller image when they enlarge it.


class VideoWriter:
    """A context manager that streams frames to ffmpeg. The file's ending chooses the format.

    The frames go to a temporary file beside `path`, which replaces `path` when the block ends, so a failure leaves an
    earlier video of that name whole. An interrupt keeps what was recorded.
    """

    def __init__(self, path: str | Path, fps: float = 30.0) -> None:
        """Checks the path and the installation, so that a mistake shows before any episode is played."""
        self._path = Path(path).expanduser()
        suffix = self._path.suffix.lower()
        if suffix not in _CODECS:
            raise UserError(f"cannot record {path}: a video's name must end in one of {', '.join(_CODECS)}")
        if self._path.is_dir():
            raise UserError(f"cannot record {path}: it is a folder")
        try:
            import imageio.v2
            import imageio_ffmpeg  # noqa: F401
        except ImportError as error:
            raise UserError(
                'recording a video needs imageio and imageio-ffmpeg: pip install ".[video]" in the tfdist folder'
            ) from error
        self._partial = self._path.with_name(f".{self._path.stem}.partial{suffix}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._partial.touch()
        except OSError as error:
            raise UserError(f"cannot record {path}: {error.strerror}") from error
        self._writer = imageio.v2.get_writer(
            self._partial, "FFMPEG", fps=fps, codec=_CODECS[suffix], macro_block_size=1
        )
        self._empty = True

    def add(self, frame: np.ndarray) -> None:
        """Appends a uint8 [height, width, 3] frame. All frames must have one size."""
        zoom = math.ceil(_SHORTEST_SIDE / min(frame.shape[:2]))
        frame = frame.repeat(zoom, axis=0).repeat(zoom, axis=1)
        # The codecs halve the colour resolution, and so need even sides.
        self._writer.append_data(np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], mode="edge"))
        self._empty = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._writer.close()
        if self._empty or isinstance(error, Exception):
            self._partial.unlink()
        else:
            self._partial.replace(self._path)
