"""The parts of `tfdist dl2_compare`. `general` and `original` each run a simulator, and give one kind of result."""
