"""The general GPU cluster: a simulator for users' own jobs, heuristics, and a policy that learns to schedule them.

`tfdist dl2 --preset=workload` trains the policy, and `tfdist dl2_compare --workload` compares the schedulers.
"""
