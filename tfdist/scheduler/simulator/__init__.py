"""A pool of GPUs that is rescheduled once per round. docs/workloads.md states its rules.

`cluster` holds the rules, and `rigid` and `elastic` the heuristics; numba compiles all three. `custom` wraps a user's
scheduler. `simulation` runs any of them from Python, `metrics` judges the result, and `env` offers it to Gymnasium.
"""
