"""Checkpoints: TF1's name-based bundles, with what a true resume needs under `tfdist/`."""

from tfdist.checkpoint.format import Checkpoint
from tfdist.checkpoint.reader import load
from tfdist.checkpoint.writer import write

load_checkpoint = load  # Its public name, as `tfdist.load_checkpoint`.

__all__ = ["Checkpoint", "load", "load_checkpoint", "write"]
