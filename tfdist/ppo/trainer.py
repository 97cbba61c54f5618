"""An iteration of `tfdist ppo`: every worker collects a rollout, and then all of them update together, or one does."""

import math
import os
from collections.abc import Sequence

from tfdist.checkpoint import Checkpoint
from tfdist.cluster.groups import Group
from tfdist.console import say
from tfdist.envs.making import find_spec
from tfdist.envs.wrappers import describe_reading
from tfdist.errors import UserError
from tfdist.nn.optimizers import Adam
from tfdist.ppo import environment, moments
from tfdist.ppo.config import GymConfig
from tfdist.ppo.network import ActorCritic
from tfdist.ppo.worker import MOMENTS, WEIGHTS, GymWorker
from tfdist.rl import data_parallel, episodes
from tfdist.training.launch import train
from tfdist.training.session import Session
from tfdist.training.system import Report, System

_NO_ENVIRONMENT = "name an environment with --env_name, such as --env_name=CartPole-v1, or choose a --preset"


class GymPPO(System[GymConfig]):
    """The global step counts environment steps."""

    name = "ppo"
    config_class = GymConfig
    worker_class = GymWorker
    summary_secs = 0.0

    def __init__(self, config: GymConfig) -> None:
        super().__init__(config)
        self._groups = [WEIGHTS, MOMENTS] if moments.initial(config) else [WEIGHTS]
        self._learners: str | None = None

    @classmethod
    def configure(cls, config: GymConfig, checkpoint: Checkpoint | None) -> GymConfig:
        if checkpoint is None and not config.env_name:
            raise UserError(_NO_ENVIRONMENT)
        if checkpoint is not None and checkpoint.command != cls.name:
            raise UserError(f"{checkpoint.path} was not written by tfdist ppo: choose another --run_dir")
        with environment.make_environment(config) as env:
            config = environment.with_spaces(config, env)
            say(describe_reading(env))
        if checkpoint is not None:
            environment.require_fit(config.continuing(checkpoint.settings), GymConfig.from_dict(checkpoint.settings))
        return config

    @classmethod
    def groups(cls, config: GymConfig) -> Sequence[Group]:
        weights = Group(WEIGHTS, ActorCritic(config).initial_weights(config.seed), Adam(epsilon=config.adam_epsilon))
        return [weights, Group(MOMENTS, initial)] if (initial := moments.initial(config)) else [weights]

    @property
    def last_step(self) -> int:
        return self.config.total_steps

    def step(self, session: Session) -> Report:
        config, left = self.config, self.config.total_steps - session.step
        steps = min(config.rollout_steps, math.ceil(left / config.num_envs))
        rate = config.learning_rate * (left / config.total_steps if config.anneal else 1)
        self._learners = self._learners or data_parallel.choose(session, config.learners)
        units = session.submit_each(
            "iterate",
            trains=self._groups,
            with_peers=True,
            learners=self._learners,
            steps=steps,
            steps_before=session.step,
            learning_rate=rate,
        )
        results = session.wait(units)
        ended = [episode for result in results for episode in result["episodes"]]
        scalars = results[0]["scalars"] | episodes.record(session.state, ended)
        return Report(steps * config.num_envs, steps * config.num_envs, scalars, episodes.progress(session.state))

    def evaluation_command(self, run_dir: str) -> str:
        return f"tfdist evaluate {run_dir}"


def main(config: GymConfig) -> None:
    """Runs the command."""
    # A mistake here should leave no folder behind. A task started by hand may be a ps, which needs no environment.
    if not config.job_name and "TF_CONFIG" not in os.environ:
        if config.env_name:
            find_spec(config.env_name)
        elif not config.run_dir:
            raise UserError(_NO_ENVIRONMENT)
    train(GymPPO, config)
