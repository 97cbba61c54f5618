"""Thought-SC2's thought game: a small, deterministic Protoss economy against a growing army of Marines.

`rules` has the compiled rules. `games` steps many games at once, and has the stand-in for StarCraft II.
"""
