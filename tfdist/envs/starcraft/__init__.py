"""StarCraft II as Thought-SC2's agent plays it: a few counts in, one of fifteen macros out.

`spaces`, `settings` and `env` can be imported anywhere. `view` and `match` import pysc2, which cannot share a process
with TensorFlow, so `env` runs them in a child process.
"""
