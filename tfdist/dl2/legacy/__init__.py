"""What exists only for the original's checkpoints, text files and TensorBoard tags."""
