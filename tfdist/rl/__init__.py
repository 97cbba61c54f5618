"""The data path, from an environment to a gradient, and the returns, losses and distributions used along it.

    batched environment -> collector -> trajectory -> (replay) -> learner -> replica

A name is imported on first use, because `tfdist --help` reads settings from this package and must not wait for
TensorFlow.
"""

import pkgutil
from typing import Any

_PUBLIC = {
    "tfdist.envs.factory": ["make_env"],
    "tfdist.rl.environments.base": ["BatchedEnv", "EnvList", "Episode", "StepResult"],
    "tfdist.rl.collector": ["Collector"],
    "tfdist.rl.trajectory": ["Decision", "PolicyInput", "Trajectory"],
    "tfdist.rl.replay": ["Replay"],
    "tfdist.rl.learner": ["Learner"],
    "tfdist.rl.evaluation": ["evaluate"],
    "tfdist.rl.system": ["AsynchronousSystem"],
    "tfdist.rl.losses": ["clipped_surrogate", "discounted_returns", "generalised_advantages", "squared_error"],
    "tfdist.rl.distributions": ["Categorical", "Gaussian", "epsilon_greedy", "pick", "restrict"],
    "tfdist.rl.actor_critic.trainer": ["Prediction"],
}
__all__ = sorted(name for names in _PUBLIC.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _PUBLIC.items():
        if name in names:
            return pkgutil.resolve_name(f"{module}:{name}")
    raise AttributeError(f"module 'tfdist.rl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
