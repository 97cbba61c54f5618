"""TF1-exact layers and optimisers.

A network is a pure function of a mapping from checkpoint names to tensors. The same code therefore runs on a worker's
copy of the weights, inside an XLA loop, and on the constants of a loaded checkpoint.
"""
