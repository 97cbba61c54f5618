"""What the server of `forking` imports, in the way that the command does."""

import gc
import importlib
import os

from tests.tracing import skip_stack_traces
from tfdist.cluster.tensorflow_setup import quiet_tensorflow

# oneDNN searches all of TensorFlow's kernels in each new process, and a cluster starts many. It stays on in pytest's
# own process, and in the tests that start a fresh interpreter.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
quiet_tensorflow()
skip_stack_traces()
for name in ("tfdist.cli", "tfdist.training.train", "tfdist.envs.factory", "tfdist.nn.cpu"):
    importlib.import_module(name)
# numba would load its implementations in every worker, at the first call of a compiled function.
importlib.import_module("numba.core.registry").cpu_target.target_context.refresh()
gc.freeze()
