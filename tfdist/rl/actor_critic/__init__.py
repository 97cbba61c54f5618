"""What `ppo` and `a3c` share: a policy and a value function for any Gymnasium environment, and all but their loss."""
