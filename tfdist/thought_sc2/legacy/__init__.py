"""What exists only for the original's checkpoint names."""
