"""What exists only for the original's names, folders and console lines."""
