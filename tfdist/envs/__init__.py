"""Gymnasium environments and wrappers. Nothing here imports TensorFlow."""
