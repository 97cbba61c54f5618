"""Checkpoints: TF1's name-based bundles, with what a true resume needs under `tfdist/`."""

from tfdist.checkpoint.format import Checkpoint
from tfdist.checkpoint.paths import find
from tfdist.checkpoint.reader import DamagedError, load, read
from tfdist.checkpoint.writer import write

load_checkpoint = load  # Its public name, as `tfdist.load_checkpoint`.

__all__ = ["Checkpoint", "DamagedError", "find", "load", "load_checkpoint", "read", "write"]
