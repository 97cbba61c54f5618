"""Thought-SC2's thought game: a small, deterministic Protoss economy against a growing army of Marines.

`rules` is the one copy of the rules, `games` steps many games at once, and `env` is the Gymnasium face.
"""
