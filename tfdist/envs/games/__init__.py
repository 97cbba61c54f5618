"""The games that tfdist provides, and what it adds to the simulators of Atari, ViZDoom and DeepMind Lab."""
