"""Chooses the kind of batched environment that a worker's settings ask for."""

from collections.abc import Callable

import gymnasium

from tfdist.envs.settings import EnvSettings
from tfdist.rl.env_threads import ThreadedEnvs
from tfdist.rl.environments import OwnedEnvList, WorkerEnvs


def make_worker_envs(
    settings: EnvSettings, make: Callable[[], gymnasium.Env], count: int, seed: Callable[[int], int]
) -> WorkerEnvs:
    """A batched environment with at least `count` rows, which the caller closes.

    Args:
        settings: They say how the rows are stepped.
        make: Builds one row's environment, as the trainer's network sees it.
        count: The rows that the worker wants.
        seed: Gives the seed of the row with that number. It is called when the row is built.
    """
    envs = ThreadedEnvs(make, seed, settings.env_threads) if settings.env_threads else OwnedEnvList(make, seed)
    try:
        envs.resize(count)
    except BaseException:
        envs.close()
        raise
    return envs
