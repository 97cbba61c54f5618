"""The chief's side of a trainer for any Gymnasium environment: it reads the spaces, and declares the variables."""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from tfdist.checkpoint import Checkpoint
from tfdist.cluster.groups import Group
from tfdist.console import log
from tfdist.envs.factory import find_spec
from tfdist.envs.preprocessing.wrapper import describe_reading
from tfdist.envs.user_code.imports import find_callable
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.rl import background
from tfdist.rl.agent import environment, moments
from tfdist.rl.agent.config import GymnasiumConfig
from tfdist.rl.agent.network import BACKGROUND, AgentNetwork
from tfdist.rl.distributions import restrict
from tfdist.rl.stable_baselines import conversion, files
from tfdist.rl.system import GymnasiumSystem
from tfdist.rl.trajectory import Decision, PolicyInput
from tfdist.settings import Sources

C = TypeVar("C", bound=GymnasiumConfig)

# The groups: what gradients train, and the rest, which is the running moments, a background and a torso's state.
WEIGHTS, MOMENTS = "weights", "moments"
_NO_ENVIRONMENT = "name an environment with --env_name, such as --env_name=CartPole-v1, or choose a --preset"


class AgentSystem(GymnasiumSystem[C]):
    """A subclass gives its classes, `trained_group` and `step`. The global step counts environment steps.

    Attributes:
        group_names: What a unit of work that learns has to train.
    """

    network_class: ClassVar[type[AgentNetwork]]

    def __init__(self, config: C) -> None:
        super().__init__(config)
        self.network = self.network_class(config)
        has_others = moments.initial(config) or self.network.untrained
        self.group_names = [WEIGHTS, MOMENTS] if has_others else [WEIGHTS]

    @classmethod
    @abc.abstractmethod
    def trained_group(cls, config: C, weights: Arrays) -> Group:
        """The group `WEIGHTS`, with its optimiser."""

    @classmethod
    def check(cls, config: C) -> None:
        if config.env_name:
            find_spec(config.env_name)
        elif not config.run_dir:
            raise UserError(_NO_ENVIRONMENT)
        if config.network:
            find_callable("network", config.network)

    @classmethod
    def imported(cls, path: str, sources: Sources[C]) -> Checkpoint | None:
        agent = files.find(path)
        return conversion.as_checkpoint(agent, cls.name, sources) if agent else None

    @classmethod
    def with_preset(cls, sources: Sources[C], checkpoint: Checkpoint | None) -> Sources[C]:
        return sources.preferring(checkpoint.preferred) if isinstance(checkpoint, conversion.Converted) else sources

    @classmethod
    def derive(cls, config: C, checkpoint: Checkpoint | None, sources: Sources[C]) -> C:
        if checkpoint is None or not config.init_from:
            return config
        trained = GymnasiumConfig.from_dict(checkpoint.settings)
        return sources.fill(config, earlier_steps=trained.earlier_steps + checkpoint.step)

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
            trained = GymnasiumConfig.from_dict(checkpoint.settings)
            environment.require_fit(config.continuing(checkpoint.settings), trained)
        return config

    @classmethod
    def groups(cls, config: C) -> Sequence[Group]:
        network = cls.network_class(config)
        weights = network.initial_weights(config.seed)
        others = moments.initial(config) | {name: weights.pop(name) for name in sorted(network.untrained)}
        trained = dataclasses.replace(cls.trained_group(config, weights), constraints=network.constraints)
        return [trained, Group(MOMENTS, others)] if others else [trained]

    def measured_weights(self) -> Arrays:
        if BACKGROUND not in self.network.weights:
            return {}
        config, distribution = self.config, self.network.distribution
        rng, make = np.random.default_rng(config.seed), functools.partial(environment.make_for_network, config)

        def at_random(seen: PolicyInput) -> Decision:
            heads = restrict(np.zeros((len(seen.rows), distribution.width), np.float32), seen.masks)
            return Decision(distribution.for_env(distribution.choose(heads, rng)))

        observed = environment.as_inputs(background.glimpses(config, make, at_random, config.seed), config)
        return {BACKGROUND: background.median(observed[environment.IMAGES])}

    @property
    def last_step(self) -> int:
        return self.config.total_steps

    def scheduled_rate(self, step: int, state: Mapping[str, Any]) -> float:
        config = self.config
        left = max(config.total_steps - step, 0)
        rate = config.learning_rate * (left / max(config.total_steps, 1) if config.anneal else 1)
        return self.scheduled(step).get("learning_rate", rate)
