"""Settings for the whole test run."""

import atexit
import gc
import os
import shutil
import tempfile

import hypothesis

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # benchmarks/gpu.py checks a GPU.
os.environ["XDG_CACHE_HOME"] = cache = tempfile.mkdtemp()  # It records the code that its user has trained with.
atexit.register(shutil.rmtree, cache, ignore_errors=True)
for name in ("TF_CONFIG", "SLURM_JOB_ID", "SLURM_STEP_NUM_TASKS"):
    os.environ.pop(name, None)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that the last to be handed out are short and no core is left idle."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_collection_finish():
    """Keeps the garbage collector from walking through TensorFlow's modules again and again."""
    gc.freeze()
