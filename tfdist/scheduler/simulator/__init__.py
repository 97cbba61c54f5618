"""A pool of GPUs that is rescheduled once per round. docs/workloads.md states its rules.

`cluster` holds the rules, and `heuristics` the hand-written schedulers; numba compiles both. `custom` wraps a user's
scheduler. `simulation` runs any of them from Python and judges the result, and `env` offers it to Gymnasium.
"""
