"""Thought-SC2 (Liu et al., arXiv 1903.00715): PPO in a thought game, then in StarCraft II."""
