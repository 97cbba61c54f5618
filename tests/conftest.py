"""Settings for the whole test run."""

import atexit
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
