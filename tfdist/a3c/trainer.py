"""A step of `tfdist a3c`: whichever worker is done first reports, and is given more to do."""

import math
from concurrent.futures import Future
from typing import Any

from tfdist.a3c.config import A3CConfig
from tfdist.a3c.inference import A3CModel
from tfdist.a3c.worker import A3CWorker
from tfdist.cluster.groups import Group
from tfdist.nn.layout import Arrays
from tfdist.nn.optimizers import RMSProp
from tfdist.rl import episodes
from tfdist.rl.actor_critic.trainer import ActorCriticSystem
from tfdist.rl.actor_critic.worker import WEIGHTS
from tfdist.training.budget import StepBudget
from tfdist.training.session import Report, Session


class A3C(ActorCriticSystem[A3CConfig]):
    """Asynchronous: all workers share RMSProp's mean squares, which live on the ps."""

    name = "a3c"
    config_class = A3CConfig
    worker_class = A3CWorker
    model_class = A3CModel

    def __init__(self, config: A3CConfig) -> None:
        super().__init__(config)
        self._budget = StepBudget()

    @classmethod
    def trained_group(cls, config: A3CConfig, weights: Arrays) -> Group:
        optimizer = RMSProp(config.rmsprop_decay, epsilon=config.rmsprop_epsilon)
        return Group(WEIGHTS, weights, optimizer, apply_on_ps=config.exchange_period == 1, asynchronous=True)

    def step(self, session: Session) -> Report:
        config = self.config

        def submit(first: int, steps: int) -> Future[Any]:
            updates, rate = math.ceil(steps / config.rollout_size), self.scheduled_rate(first, session.state)
            return session.submit(
                "learn",
                trains=self.group_names,
                step=first,
                updates=updates,
                learning_rate=rate,
                statistics=self.statistics,
            )

        result = self._budget.stream(session, submit, config.exchange_period * config.rollout_size, config.total_steps)
        self.take_in(session, result["findings"])
        scalars = result["scalars"] | episodes.record(session.state, result["episodes"])
        scalars["train/learning_rate"] = self.scheduled_rate(session.step, session.state)
        return Report(result["steps"], result["steps"], scalars, episodes.progress(session.state))


main = A3C.main
