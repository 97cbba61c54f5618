"""`tfdist dqn`: deep Q-learning from a replay, for any Gymnasium environment with one discrete action."""
