"""Thought-SC2's thought game: a small, deterministic Protoss economy against a growing army of Marines.

`rules` has the rules, `games` steps many games at once, and `stand_in` makes them look like StarCraft II.
"""
