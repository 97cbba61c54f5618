"""Playing a trace: the compiled decision loop under a policy, and a heuristic as a teacher."""
