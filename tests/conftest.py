"""Settings for the whole test run."""

import atexit
import gc
import os
import shutil
import tempfile

import hypothesis

from tests.tracing import skip_stack_traces

# A test compiles a function and then calls it only a few times, so XLA should compile quickly and not optimise.
# `test_default_settings` trains without these flags, and compares the results.
QUICK_XLA = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)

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
    """Files with slow tests go first, so that the last to be handed out are short and no core is left idle."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_collection_finish():
    """Speeds up tracing, and keeps the garbage collector from walking through TensorFlow's modules again and again."""
    skip_stack_traces()
    gc.freeze()
