"""The progress bar of a notebook: drawn in the kernel's own process, for a run that may be in another."""

import html
import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

FILE_VARIABLE = "TFDIST_PROGRESS_FILE"  # Where the kernel that started this process looks for the progress.

# Takes the step, the last step if there is one, and the same in words.
Draw = Callable[[int, int | None, str], None]


def is_kernel() -> bool:
    """Whether this process runs the cells of a notebook."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") and multiprocessing.parent_process() is None


def open_bar() -> Draw | None:
    """A bar in the notebook that started the run, if one did."""
    if is_kernel():
        return _Bar().draw
    return _leave_for_the_kernel if FILE_VARIABLE in os.environ else None


def _leave_for_the_kernel(*progress: object) -> None:
    path = Path(os.environ[FILE_VARIABLE])
    (draft := path.with_suffix(".new")).write_text(json.dumps(progress))
    draft.replace(path)


class _Bar:
    """Plain HTML, which needs no widget extension and is still there when the notebook is opened again."""

    def __init__(self) -> None:
        self._output: Any = None

    def draw(self, step: int, total: int | None, text: str) -> None:
        filled = f' value="{step}" max="{total}"' if total else ""
        forms = {"text/plain": text, "text/html": f"<progress{filled}></progress> {html.escape(text)}"}
        if self._output is None:
            self._output = sys.modules["IPython"].display.display(forms, raw=True, display_id=True)
        else:
            self._output.update(forms, raw=True)
