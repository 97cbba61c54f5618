"""Asynchronous REINFORCE on tfdist's runtime: python reinforce.py --run_dir=runs/reinforce"""

import dataclasses
from collections.abc import Mapping, Sequence

import gymnasium
import numpy as np
import tensorflow as tf

import tfdist


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(tfdist.TrainingConfig):
    """Every field is a flag, beside the cluster's and the run's."""

    episodes: int = tfdist.flag(1000, "Episodes to play in all.", minimum=1)
    learning_rate: float = tfdist.flag(0.05, "Adam's step size.", above=0)
    goal: float = tfdist.flag(195.0, "Stop once the running mean of the returns reaches this.")


class Player(tfdist.Worker[Config]):
    """Lives in each worker's process, with its environment."""

    def __init__(self, config: Config, context: tfdist.WorkerContext) -> None:
        super().__init__(config, context)
        self.env = gymnasium.make("CartPole-v1")
        self.policy = context.replicas["policy"]

    def episode(self) -> int:
        """A unit of work: play with the weights just pulled, and leave a gradient to be pushed."""
        weights, rng = self.policy.arrays()["policy/weights"], self.context.rng
        state, _ = self.env.reset(seed=int(rng.integers(2**31)))
        states, actions, done = [], [], False
        while not done:
            states.append(state)
            actions.append(int(np.argmax(state @ weights + rng.gumbel(size=2))))
            state, _, terminated, truncated, _ = self.env.step(actions[-1])
            done = terminated or truncated
        returns = np.cumsum(0.99 ** np.arange(len(actions), dtype=np.float32))[::-1]
        params = self.policy.params()
        with tf.GradientTape() as tape:
            tape.watch(params)
            logits = np.stack(states) @ params["policy/weights"]
            surprise = tf.nn.sparse_softmax_cross_entropy_with_logits(actions, logits)
            loss = tf.reduce_mean(surprise * (returns - returns.mean()) / returns.std())
        self.policy.apply(tape.gradient(loss, params), self.config.learning_rate)
        return len(actions)


class Reinforce(tfdist.System[Config]):
    """Learns to balance a pole, one episode a step."""

    name = "reinforce"
    config_class = Config
    worker_class = Player

    @classmethod
    def groups(cls, config: Config) -> Sequence[tfdist.Group]:
        weights: Mapping[str, np.ndarray] = {"policy/weights": np.zeros((4, 2), np.float32)}
        return [tfdist.Group("policy", weights, tfdist.Adam(), apply_on_ps=True)]

    @property
    def last_step(self) -> int:
        return self.config.episodes

    def step(self, session: tfdist.Session) -> tfdist.Report:
        length = session.stream(lambda: session.submit("episode", trains=["policy"]))
        return tfdist.Report(env_steps=length, scalars={"return": length})


class StopWhenSolved(tfdist.Hook):
    """Keeps its running mean in `session.state`, which every checkpoint stores."""

    def after_run(self, session: tfdist.Session, report: tfdist.Report) -> None:
        session.state["mean"] = 0.95 * session.state.get("mean", 0.0) + 0.05 * report.scalars["return"]
        if session.state["mean"] >= session.config.goal and not session.should_stop:
            print(f"Solved after {session.step} episodes.")
            session.request_stop()


if __name__ == "__main__":
    tfdist.main(Reinforce, hooks=[StopWhenSolved()])
