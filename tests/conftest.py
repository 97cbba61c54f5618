"""Settings for the whole test run."""

import atexit
import gc
import os
import re
import shutil
import sys
import tempfile

import hypothesis
import pytest

from tests.tracing import skip_stack_traces

# A test compiles a function and then calls it only a few times, so XLA should compile quickly and not optimise.
# `test_default_settings` trains without these flags, and compares the results.
QUICK_XLA = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)
# Grappler rewrites a graph before its first call, which takes an eighth of a short run. It stays on for these files,
# which compare numbers, and in every process that a test starts.
WITH_GRAPPLER = re.compile(r"/nn/|/release/|maths|losses|golden|reference|network|learner|internals")

os.environ.setdefault("XLA_FLAGS", QUICK_XLA)
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # Or its idle threads spin in every new process.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # benchmarks/gpu.py checks a GPU.
os.environ["XDG_CACHE_HOME"] = cache = tempfile.mkdtemp()  # It records the code that its user has trained with.
atexit.register(shutil.rmtree, cache, ignore_errors=True)
for name in ("TF_CONFIG", "SLURM_JOB_ID", "SLURM_STEP_NUM_TASKS"):
    os.environ.pop(name, None)

gc.set_threshold(50_000)  # Importing and tracing make many objects and little garbage.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that the last to be handed out are short and no core is left idle.

    The release's runs lead. They fill numba's cache in one process, where a cluster's workers would each compile.
    """
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path not in slow, item.path.parent.name != "release"))


def pytest_collection_finish():
    """Speeds up tracing, and keeps the garbage collector from walking through TensorFlow's modules again and again."""
    skip_stack_traces()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def grappler(request):
    if tf := sys.modules.get("tensorflow"):
        is_on = WITH_GRAPPLER.search(request.node.nodeid)
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not is_on})
