"""What `make_env` puts around a user's environment, and how it works with the user's own wrappers."""
