"""Asynchronous Q-learning and Sarsa (Mnih et al., 2016), after devsisters/async-rl-tensorflow, and PQN."""
