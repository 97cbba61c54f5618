"""What reinforcement-learning algorithms share: returns, losses, distributions, rollouts and evaluation."""
