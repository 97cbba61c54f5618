"""Asynchronous one-step Q-learning (Mnih et al., 2016), after devsisters/async-rl-tensorflow."""
