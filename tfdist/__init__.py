"""Four TensorFlow 1 distributed reinforcement-learning systems on one TensorFlow 2 parameter-server runtime."""

__version__ = "0.1.0"
