"""`tfdist sac`: soft actor-critic, for any Gymnasium environment with bounded continuous actions."""
