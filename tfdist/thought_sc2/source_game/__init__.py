"""Thought-SC2's second half: training on in StarCraft II, or in anything with its inputs and actions."""
