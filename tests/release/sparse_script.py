"""A user's script with a sparse group, written against the second release."""

import dataclasses

import numpy as np
import tensorflow as tf

import tfdist


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(tfdist.TrainingConfig):
    steps: int = tfdist.flag(3, "The budget.")


class Shrinker(tfdist.Worker):
    def shrink(self):
        replica = self.context.replicas["words"]
        replica.apply(replica.params(), 0.1)
        return {}


class Lookup(tfdist.System):
    """Each step moves a few rows of two tables: one from a worker, and one from the chief."""

    name = "lookup"
    config_class = Config
    worker_class = Shrinker

    @classmethod
    def groups(cls, config):
        table = np.arange(16, dtype=np.float32).reshape(8, 2)
        return [
            tfdist.Group("words", {"words/table": table}, tfdist.Adagrad(), apply_on_ps=True, sparse=True),
            tfdist.Group("tags", {"tags/table": -table}, tfdist.Momentum(0.9), sparse=True),
        ]

    @property
    def last_step(self):
        return self.config.steps

    def step(self, session):
        ids = np.array([session.step, 7, session.step])
        session.wait([session.submit("shrink", trains=[("words", ids)])])
        rows = tf.IndexedSlices(np.ones((3, 2), np.float32), ids)
        session.apply_gradients("tags", {"tags/table": rows}, 0.1)
        return tfdist.Report()


def train(run_dir, **settings):
    tfdist.train(Lookup, Config(run_dir=str(run_dir), num_workers=0, num_threads=1, **settings))
