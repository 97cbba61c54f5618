"""What tfdist needs of the operating system: child processes, signals, hung calls and a private network.

Nothing here imports TensorFlow, so environments can use it too.
"""
