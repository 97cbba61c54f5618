"""Chooses the kind of batched environment that a worker's settings ask for."""

from collections.abc import Callable

import gymnasium

from tfdist.console import log
from tfdist.envs.batches.rows import RowRequest, simulator_of
from tfdist.envs.settings import EnvSettings
from tfdist.rl.environments.base import OwnedEnvList, WorkerEnvs
from tfdist.rl.environments.lockstep import LockstepEnvs
from tfdist.rl.environments.processes import ProcessEnvs
from tfdist.rl.environments.threads import ThreadedEnvs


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
    envs = _of_the_right_kind(settings, make, count, seed)
    try:
        envs.resize(count)
    except BaseException:
        envs.close()
        raise
    if len(envs) != count:
        log.info(f"The simulator fixes its number of rows or agents, so a worker has {len(envs)} and not {count}.")
    return envs


def _of_the_right_kind(
    settings: EnvSettings, make: Callable[[], gymnasium.Env], count: int, seed: Callable[[int], int]
) -> WorkerEnvs:
    if settings.env_threads:
        return ThreadedEnvs(make, seed, settings.env_threads)
    if settings.vectorization_mode == "async":
        return ProcessEnvs(getattr(settings, "env_name", ""), make, seed)
    # Only the first environment reveals whether the user's function gives a batch.
    request = RowRequest(count, seed(0))
    with request.in_force():
        first = make()
    if simulator_of(first) is not None:
        return LockstepEnvs(make, seed, first, request)
    waiting = [first]
    return OwnedEnvList(lambda: waiting.pop() if waiting else make(), lambda row: seed(row) if row else request.seed)
