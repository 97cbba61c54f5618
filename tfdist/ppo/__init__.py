"""PPO: Thought-SC2's two trainers (arXiv 1903.00715), and the same learner for any Gymnasium environment."""
