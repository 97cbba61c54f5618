"""What both simulators need to judge a scheduler."""

import numpy as np

from tfdist.errors import UserError


class UnfinishedError(UserError):
    """A scheduler does not finish its jobs."""


def mean_contention(submit_times: np.ndarray, end_times: np.ndarray) -> np.ndarray:
    """For each job, the time-average number of submitted, unfinished jobs over its life, itself included."""
    times = np.concatenate([submit_times, end_times])
    order = np.argsort(times, kind="stable")
    present = np.cumsum(np.where(order < len(submit_times), 1, -1))
    job_seconds = np.zeros(len(times))
    job_seconds[order[1:]] = np.cumsum(present[:-1] * np.diff(times[order]))
    at_submit, at_end = np.split(job_seconds, 2)
    lives = end_times - submit_times
    return np.maximum(np.divide(at_end - at_submit, lives, out=np.ones(len(lives)), where=lives > 0), 1)
