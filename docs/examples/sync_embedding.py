"""A supervised script with SyncReplicasOptimizer and an embedding, ported: python sync_embedding.py --num_ps=2

It learns whether a sentence has more good words than bad ones. Then `evaluate runs/sentiment` in place of the flags
measures it, and `export runs/sentiment DIR` writes a SavedModel.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import tfdist

LENGTH = 5
TABLE = "embedding/table"
Params = Mapping[str, tf.Tensor]
HEAD = tfdist.Network()
OUTPUT = HEAD.add(tfdist.Dense("output", 32, 1, kernel=lambda rng, shape: rng.normal(0, 0.3, shape)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(tfdist.TrainingConfig):
    """The script's flags. Those of the cluster are there already."""

    train_steps: int = tfdist.flag(500, "Updates in all.", minimum=1)
    replicas_to_aggregate: int = tfdist.flag(2, "Gradients that are averaged for one update.", minimum=1)
    batch_size: int = tfdist.flag(64, "Sentences behind each gradient.", minimum=1)
    vocabulary_size: int = tfdist.flag(50_000, "Rows of the embedding.", minimum=2, sticky=True)
    learning_rate: float = tfdist.flag(0.1, "For the output layer. The embedding takes ten times as much.", above=0)


def batch(config: Config, size: int, *key: int) -> tuple[np.ndarray, np.ndarray]:
    """Sentences of words that follow Zipf's law, and their labels. Odd words are the good ones."""
    words = np.random.default_rng([config.seed, *key]).zipf(1.3, (size, LENGTH)) % config.vocabulary_size
    return words, np.float32((words % 2).mean(axis=1) > 0.5)


def logits(params: Params, embedded: tf.Tensor) -> tf.Tensor:
    """From the words' vectors, [N, LENGTH, 32], to [N]."""
    return OUTPUT(params, tf.reduce_mean(embedded, axis=1))[:, 0]


def predict(params: Params, words: tf.Tensor) -> Params:
    """Outside training, from the whole table."""
    return {"probability": tf.sigmoid(logits(params, tf.gather(params[TABLE], words)))}


@tf.function
def differentiate(params: Params, labels: tf.Tensor) -> tuple[tf.Tensor, Params]:
    """The loss and its gradients. `params[TABLE]` holds the looked-up rows only."""
    with tf.GradientTape() as tape:
        tape.watch(params)
        loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits(params, params[TABLE])))
    return loss, tape.gradient(loss, params)


class Learner(tfdist.Worker[Config]):
    """What was each worker's graph."""

    def gradients(self, labels: np.ndarray) -> dict[str, Any]:
        """A unit of work. It changes nothing: the chief applies the mean."""
        replicas = self.context.replicas
        loss, gradients = differentiate(replicas["output"].params() | replicas["embedding"].params(), labels)
        return {"loss": float(loss), **{name: gradient.numpy() for name, gradient in gradients.items()}}


class Sentiment(tfdist.System[Config]):
    """Classifies sentences by the mean of their words' vectors."""

    name = "sentiment"
    config_class = Config
    worker_class = Learner

    @classmethod
    def groups(cls, config: Config) -> Sequence[tfdist.Group]:
        rng = np.random.default_rng(config.seed)
        table = 0.1 * rng.standard_normal((config.vocabulary_size, OUTPUT.inputs), np.float32)
        return [
            tfdist.Group("embedding", {TABLE: table}, tfdist.Adagrad(), sparse=True),
            tfdist.Group("output", HEAD.initial_weights(rng), tfdist.Momentum(0.9)),
        ]

    @property
    def last_step(self) -> int:
        return self.config.train_steps

    def step(self, session: tfdist.Session) -> tfdist.Report:
        config, count = self.config, self.config.replicas_to_aggregate
        batches = [batch(config, config.batch_size, 1 + session.step, replica) for replica in range(count)]
        results = session.wait(
            session.submit("gradients", reads=["output", ("embedding", words)], labels=labels)
            for words, labels in batches
        )
        # As in SyncReplicasOptimizer, a row's mean is over the gradients that hold it, not over all of them.
        ids = np.concatenate([words for words, _ in batches])
        holders = sum(np.isin(ids, words) for words, _ in batches)
        rows = tf.IndexedSlices(np.concatenate([result[TABLE] for result in results]) / holders[..., None], ids)
        means = {name: np.mean([result[name] for result in results], axis=0) for name in ["loss", *HEAD.weights]}
        session.apply_gradients("embedding", {TABLE: rows}, 10 * config.learning_rate)
        session.apply_gradients("output", means, config.learning_rate)
        return tfdist.Report(scalars={"loss": means["loss"]})

    @classmethod
    def evaluate(cls, checkpoint: Any, episodes: int, record: object = None) -> dict[str, float]:
        """An episode is a batch that training never draws. The first number chooses the best checkpoint."""
        config = Config(**checkpoint.settings)
        words, labels = batch(config, episodes * config.batch_size, 0)
        guesses = predict(checkpoint.arrays, words)["probability"].numpy() > 0.5
        return {"accuracy": float(np.mean(guesses == labels))}

    @classmethod
    def serving(cls, checkpoint: Any) -> tuple[Callable[..., Params], dict[str, tf.TensorSpec]]:
        return predict, {"words": tf.TensorSpec([None, LENGTH], tf.int64)}


if __name__ == "__main__":
    tfdist.main(Sentiment, hooks=[tf.compat.v1.train.LoggingTensorHook(["global_step", "loss"], every_n_iter=100)])
