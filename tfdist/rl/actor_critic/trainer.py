"""What an actor-critic's chief does whatever its algorithm: read the environment, and declare the variables."""

import abc
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from tfdist.checkpoint import Checkpoint
from tfdist.cluster.groups import Group
from tfdist.console import log
from tfdist.envs.importing import find_callable
from tfdist.envs.making import find_spec
from tfdist.envs.wrappers import describe_reading
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.rl.actor_critic import environment, moments
from tfdist.rl.actor_critic.config import ActorCriticConfig
from tfdist.rl.actor_critic.network import ActorCritic
from tfdist.rl.actor_critic.worker import MOMENTS, WEIGHTS
from tfdist.rl.findings import GymnasiumSystem
from tfdist.training.hooks import Hook
from tfdist.training.launch import train

C = TypeVar("C", bound=ActorCriticConfig)

_NO_ENVIRONMENT = "name an environment with --env_name, such as --env_name=CartPole-v1, or choose a --preset"


class ActorCriticSystem(GymnasiumSystem[C]):
    """A subclass gives `model_class`, `trained_group` and `step`. The global step counts environment steps.

    Attributes:
        group_names: What a unit of work that learns has to train.
    """

    def __init__(self, config: C) -> None:
        super().__init__(config)
        self.network = ActorCritic(config)
        has_others = moments.initial(config) or self.network.untrained
        self.group_names = [WEIGHTS, MOMENTS] if has_others else [WEIGHTS]

    @classmethod
    @abc.abstractmethod
    def trained_group(cls, config: C, weights: Arrays) -> Group:
        """The group `WEIGHTS`, with its optimiser."""

    @classmethod
    def main(cls, config: C, hooks: Sequence[Hook] = ()) -> None:
        """Runs the command."""
        # A mistake here should leave no folder behind. A task started by hand may be a ps, which needs no environment.
        if not config.job_name and "TF_CONFIG" not in os.environ:
            if config.env_name:
                find_spec(config.env_name)
            elif not config.run_dir:
                raise UserError(_NO_ENVIRONMENT)
            if config.network:
                find_callable("network", config.network)
        train(cls, config, hooks=hooks)

    @classmethod
    def configure(cls, config: C, checkpoint: Checkpoint | None) -> C:
        if checkpoint is None and not config.env_name:
            raise UserError(_NO_ENVIRONMENT)
        if checkpoint is not None and checkpoint.command != cls.name:
            raise UserError(f"{checkpoint.path} was not written by tfdist {cls.name}: choose another --run_dir")
        with environment.make_environment(config) as env:
            config = environment.with_spaces(config, env)
            log.info(describe_reading(env) + (" Only those that its mask allows are taken." if config.masked else ""))
        if checkpoint is not None:
            trained = ActorCriticConfig.from_dict(checkpoint.settings)
            environment.require_fit(config.continuing(checkpoint.settings), trained)
            if config.init_from and "earlier_steps" not in config.inherited:
                config = config.replace(earlier_steps=trained.earlier_steps + checkpoint.step)
        return config

    @classmethod
    def groups(cls, config: C) -> Sequence[Group]:
        network = ActorCritic(config)
        weights = network.initial_weights(config.seed)
        others = moments.initial(config) | {name: weights.pop(name) for name in sorted(network.untrained)}
        trained = dataclasses.replace(cls.trained_group(config, weights), constraints=network.constraints)
        return [trained, Group(MOMENTS, others)] if others else [trained]

    @property
    def last_step(self) -> int:
        return self.config.total_steps

    def scheduled_rate(self, step: int, state: Mapping[str, Any]) -> float:
        config = self.config
        left = max(config.total_steps - step, 0)
        return config.learning_rate * (left / max(config.total_steps, 1) if config.anneal else 1)
