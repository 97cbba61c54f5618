"""Calls what makes an environment, and shows the first row of the result if that is a batch."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from tfdist.envs.batches.agents import AgentsSimulator
from tfdist.envs.batches.rows import BatchRow, current_request
from tfdist.envs.batches.vector import SEEDS, VectorSimulator
from tfdist.errors import UserError
from tfdist.process import watchdog


def make_env_or_row(maker: Callable[..., Any], arguments: Mapping[str, Any], name: str) -> gymnasium.Env:
    """Follows the current `RowRequest`. A maker with the parameter `num_envs` is given that, and its `seed` too."""
    request = current_request()
    if request.simulator is not None:
        return BatchRow(request.simulator, request.row)
    free = inspect.signature(maker).parameters.keys() - arguments.keys()
    takes_count = "num_envs" in free and "num_envs" not in getattr(
        maker, "keywords", ()
    )  # A partial may have fixed it.
    takes_seed = "seed" in free and "num_envs" in free
    arguments = {**arguments, "num_envs": request.count} if takes_count else arguments

    def build(seed: int) -> Any:
        with watchdog.timed("constructor"):
            return maker(**arguments, seed=seed % SEEDS) if takes_seed else maker(**arguments)

    made = build(request.seed)
    simulator: VectorSimulator | AgentsSimulator | None = None
    try:
        if isinstance(made, VectorEnv):  # This comes first, since an EnvPool is a `gymnasium.Env` too.
            simulator = VectorSimulator(made, name, build if takes_seed else None, request.seed)
        elif isinstance(made, _pettingzoo("ParallelEnv")):
            simulator = AgentsSimulator(made, name)
    except UserError:
        made.close()
        raise
    if simulator is not None:
        simulator.is_resizable = takes_count and not simulator.is_game and len(simulator) == request.count
        return BatchRow(simulator, 0)
    if isinstance(made, _pettingzoo("AECEnv")):
        made.close()
        raise UserError(
            f"the agents of {name} take turns, and tfdist steps them all at once. Name the game's parallel_env if it "
            "has one. Otherwise write a gymnasium.Env for one player, whose step also makes the opponents' moves."
        )
    if not isinstance(made, gymnasium.Env):
        raise UserError(f"{name} must give a gymnasium.Env, a VectorEnv or a PettingZoo ParallelEnv, and gave {made!r}")
    return made


def is_environment_class(maker: Any) -> bool:
    """Whether it is known to make an environment of some kind, before it is called."""
    return isinstance(maker, type) and issubclass(maker, (gymnasium.Env, VectorEnv, *_pettingzoo("ParallelEnv")))


def _pettingzoo(name: str) -> Any:
    """That class, or none. PettingZoo is an extra, and whoever has made one of its games has imported it."""
    module = sys.modules.get("pettingzoo.utils.env")
    return (getattr(module, name),) if module else ()
