"""Small clusters and jobs for the DL2 tests."""

import numpy as np

from tests.legacy import original_flags
from tfdist.dl2.config import LearningSettings
from tfdist.dl2.simulator.models import find_model
from tfdist.dl2.simulator.traces import TraceJob

TINY = {"large_scale": False, "cluster_num_nodes": 8, "tot_num_jobs": 6, "max_num_epochs": 2000, "sched_window_size": 4}


def tiny(**values):
    return LearningSettings.complete(**TINY | values)


def job(number, model="dssm", arrival=0, epochs=1000.0, real_epochs=None):
    return TraceJob(number, find_model(model), arrival, epochs, real_epochs or epochs)


def rng(seed=0):
    return np.random.default_rng(seed)


def random_weights(network, seed=0):
    """Weights under which every variable matters, unlike the initial ones."""
    generator = rng(seed)
    return {
        name: generator.normal(name.endswith("gamma"), 0.5 / shape[0] ** 0.5 if len(shape) == 2 else 0.2, shape).astype(
            "f"
        )
        for name, shape in network.shapes.items()
    }


def recorded_settings(record, speed_file, **values):
    """The settings under which the original wrote a record."""
    values |= {name.lower(): value for name, value in record["params"].items()}
    speed_file = speed_file if values["real_speed_trace"] else None
    return LearningSettings.complete(**original_flags(LearningSettings, "dl2") | values, speed_file=speed_file)


def recorded_trace(record):
    return [job(j["id"], j["model"], j["arrv_time"], j["num_epochs"], j["real_num_epochs"]) for j in record["jobs"]]
