"""Thought-SC2's thought game: a small, deterministic Protoss economy against a growing army of Marines.

`rules` has the rules, `games` steps many games at once, and `env` makes a Gymnasium environment of one game.
"""
