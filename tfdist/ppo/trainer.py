"""An iteration of `tfdist ppo`: every worker collects a rollout, and then all of them update together, or one does."""

import math

from tfdist.cluster.groups import Group
from tfdist.console import log
from tfdist.nn.layout import Arrays
from tfdist.nn.optimizers import Adam
from tfdist.ppo.config import GymConfig
from tfdist.ppo.inference import GymModel
from tfdist.ppo.worker import GymWorker, possible_learners
from tfdist.rl import data_parallel, episodes
from tfdist.rl.actor_critic.trainer import ActorCriticSystem
from tfdist.rl.actor_critic.worker import WEIGHTS
from tfdist.training.session import Session
from tfdist.training.system import Report


class GymPPO(ActorCriticSystem[GymConfig]):
    """Synchronous: every update learns from one rollout of all the environments."""

    name = "ppo"
    config_class = GymConfig
    worker_class = GymWorker
    model_class = GymModel
    summary_secs = 0.0

    def __init__(self, config: GymConfig) -> None:
        super().__init__(config)
        self._learners: str | None = None

    @classmethod
    def trained_group(cls, config: GymConfig, weights: Arrays) -> Group:
        return Group(WEIGHTS, weights, Adam(epsilon=config.adam_epsilon))

    def step(self, session: Session) -> Report:
        config, left = self.config, self.config.total_steps - session.step
        steps = max(min(config.rollout_steps, math.ceil(left / config.num_envs)), config.whole_steps)
        if self._learners is None:
            possible = possible_learners(config.learners, self.network)
            if (config.learners, possible) == ("all", "one"):
                log.info("The torso normalises over its batch, so one worker takes every minibatch whole.")
            self._learners = data_parallel.choose(session, possible)
        units = session.submit_each(
            "iterate",
            trains=self.group_names,
            with_peers=True,
            learners=self._learners,
            steps=steps,
            steps_before=session.step,
            learning_rate=self.scheduled_rate(session.step, session.state),
            statistics=self.statistics,
        )
        results = session.wait(units)
        for result in results:
            self.take_in(session, result["findings"])
        ended = [episode for result in results for episode in result["episodes"]]
        scalars = results[0]["scalars"] | episodes.record(session.state, ended)
        return Report(steps * config.num_envs, steps * config.num_envs, scalars, episodes.progress(session.state))


main = GymPPO.main
