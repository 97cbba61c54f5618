"""The tasks of a cluster, the variables that they share, and the supervisor that keeps them training."""
