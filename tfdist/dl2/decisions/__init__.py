"""DL2's decision loop, which numba compiles because a slot has thousands of decisions that cannot be batched.

`actor` is the loop, `folded_policy` its copy of the policy network, and `exploration` picks an action from the
network's output.
"""
