"""Q-learning from a replay of 10-step transitions, on tfdist's data path: python q_replay.py"""

import numpy as np
import tensorflow as tf

from tfdist import Adam, Group, Worker, learn, nn, rl

Q = nn.Sequential(nn.Dense("hidden", 4, 128, "relu", kernel=nn.init.he()), nn.Dense("q", 128, 2, kernel=nn.init.he()))


def policy(weights, epsilon, rng):
    q_values = nn.Compiler(Q).predictor(Q, lambda: weights)
    return lambda seen: rl.Decision(rl.epsilon_greedy(q_values(seen.observations), epsilon, rng))


def loss(params, batch, effects):
    targets = batch["rewards"] + batch["discounts"] * tf.reduce_max(Q(params, batch["next_observations"]), axis=1)
    return tf.reduce_mean(rl.squared_error(rl.pick(Q(params, batch["observations"]), batch["actions"]), targets)), {}


class QWorker(Worker):
    def __init__(self, config, context):
        super().__init__(config, context)
        self.envs = rl.EnvList([context.closing(rl.make_env("CartPole-v1"))], [context.rng.integers(2**31)])
        self.replay = rl.Replay(capacity=20_000, n_step=10)
        self.learner = rl.Learner(loss, nn.Compiler(Q), context.replicas["q"], max_norm=10.0)

    def learn(self):
        weights, rng = self.context.replicas["q"].arrays(), self.context.rng
        trajectory = rl.Collector(self.envs, policy(weights, 0.1, rng)).collect(200)
        self.replay.add(trajectory)
        for _ in range(50):
            scalars = self.learner.update(self.replay.sample(64, rng), rate=0.002)
        return {"steps": len(trajectory), "episodes": trajectory.episodes, "scalars": scalars}


class QLearning(rl.AsynchronousSystem):
    name, worker_class, last_step = "q_replay", QWorker, 20_000

    @classmethod
    def groups(cls, config):
        return [Group("q", Q.initial_weights(config.seed), Adam(), asynchronous=True)]

    @classmethod
    def evaluate(cls, checkpoint, episodes, record=None):
        return rl.evaluate(rl.make_env("CartPole-v1"), policy(checkpoint.arrays, 0, np.random.default_rng()), episodes)


learn(QLearning, eval_every=4000, eval_clip=False, run_dir="runs/q_replay")
