"""How a run names a user's environment, wrappers and network as text, finds them again, and comes to trust them."""
