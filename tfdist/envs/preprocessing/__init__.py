"""From an environment's observations to a network's input.

A trainer declares which `parts` of an observation it reads, and which `steps` it applies to them, and the run stores
both. `wrapper` applies them in NumPy for training. `tfdist.rl.preprocessing` applies them in a graph for an export.
"""
