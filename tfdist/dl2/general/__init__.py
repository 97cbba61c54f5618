"""`--preset=workload`: a policy for the general cluster, which learns on the user's workloads."""
