"""`tfdist ppo`: PPO on any Gymnasium environment."""
