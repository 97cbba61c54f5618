"""A pool of GPUs that is rescheduled once per round, for any jobs: the general cluster of docs/workloads.md.

`cluster` holds the rules, and `rigid` and `elastic` the hand-written schedulers; numba compiles all three. `simulation`
runs them from Python, `metrics` judges the result, and `env` is the Gymnasium face. `loading` finds the workloads.
"""
