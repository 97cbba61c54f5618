"""What the two job schedulers, `dl2` and `scheduler`, have in common."""
