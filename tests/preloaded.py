"""What the server of `forking` imports, in the way that the command does."""

import importlib

from tfdist.cluster.tensorflow_setup import quiet_tensorflow

quiet_tensorflow()
for name in ("tfdist.cli", "tfdist.training.train", "tfdist.envs.factory"):
    importlib.import_module(name)
