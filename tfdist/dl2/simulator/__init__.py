"""A cluster of deep-learning jobs, rescheduled once per time slot, as in DL2 (arXiv 1909.06040).

`cluster` holds the rules, `baselines` the hand-written schedulers, and `window` what a learned scheduler sees and does.
All three are compiled by numba. `simulation` runs them from Python, and `env` is the Gymnasium environment.
"""
