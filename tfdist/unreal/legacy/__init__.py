"""What exists only for the original's names, folders, tags and console lines."""
