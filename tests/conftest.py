"""Settings for the whole test run."""

import os

import hypothesis

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # benchmarks/gpu.py checks a GPU.
for name in ("TF_CONFIG", "SLURM_JOB_ID", "SLURM_STEP_NUM_TASKS"):
    os.environ.pop(name, None)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
