"""Small workloads, and the reference data where it is present."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT
from tfdist.scheduler.config import WorkloadSettings
from tfdist.scheduler.workloads.workload import Workload

CURVES = {"linear": {1: 1.0, 2: 2.0, 3: 3.0, 4: 4.0}, "dip": {1: 1.0, 2: 0.5, 3: 0.5, 4: 6.0}, "even": {2: 2.0, 4: 3.0}}


def pool(gpus, **values):
    return WorkloadSettings(nodes=1, gpus_per_node=gpus, **values)


def workload(*jobs):
    """Each job is (submit time, GPUs, length), and then a model of `CURVES` if it has one."""
    times, gpus, lengths, models = zip(*((*job, "")[:4] for job in jobs), strict=True)
    ids = [f"j{number}" for number in range(len(jobs))]
    return Workload("test", ids, np.array(times, float), np.array(gpus), models, np.array(lengths, float), CURVES)


def reference(name):
    """A path in the folder `workloads` beside the originals' reference data. Without it the calling test skips."""
    legacy = os.environ.get("TFDIST_LEGACY")
    root = (Path(legacy).parent if legacy else ROOT.parent / "shared") / "workloads"
    if not (root / name).exists():
        pytest.skip(f"the reference workloads are not in {root}, beside the folder that TFDIST_LEGACY names")
    return root / name
