"""The eight kinds of job."""

from typing import NamedTuple

# Every task needs two CPUs. Only workers need GPUs, and only for some models.
TASK_CPUS = 2

# A model's position in `MODELS`, ps tasks (0 for a job without any), workers, and the job's steps per second.
Measurement = tuple[int, int, int, float]


class JobModel(NamedTuple):
    """A neural network that jobs train.

    Attributes:
        name: What trace files and speed files call it.
        worker_gpus: GPUs that one worker needs.
        length: A generated job's epochs, as a fraction of `max_num_epochs`.
        epoch_size: Training steps in an epoch.
        compute_seconds: One step's arithmetic. This and the rest serve the placement speed model only.
        megabytes: The size of the weights.
        inter_bandwidth: MB/s between nodes.
        intra_bandwidth: MB/s within a node.
    """

    name: str
    worker_gpus: int
    length: float
    epoch_size: int
    compute_seconds: float
    megabytes: float
    inter_bandwidth: float
    intra_bandwidth: float


# The order is part of every trained policy's input: it sees a model as its position here, counted from 1.
MODELS = (
    JobModel("resnet-50", 4, 0.30, 115, 0.449, 102.2, 91.875, 306.5),
    JobModel("vgg-16", 4, 0.96, 115, 0.535, 553.4, 233.0, 427.75),
    JobModel("resnext-110", 4, 0.05, 390, 0.226, 6.92, 59.5, 63.0),
    JobModel("inception-bn", 4, 0.54, 120, 0.815, 42.1, 145.875, 1082.125),
    JobModel("seq2seq", 4, 0.95, 780, 0.075, 36.5, 120.125, 181.125),
    JobModel("cnn-text-classification", 0, 0.46, 193, 0.585, 24.0, 60.75, 159.625),
    JobModel("dssm", 0, 0.33, 349, 0.567, 6.0, 92.125, 65.625),
    JobModel("wlm", 4, 0.23, 165, 0.154, 19.2, 10.375, 22.875),
)
MODEL_NAMES = tuple(model.name for model in MODELS)
