"""PPO with Huber's loss for the values, where tfdist's own has the squared error: python ppo_huber.py"""

import tensorflow as tf

import tfdist
from tfdist import rl


class HuberPPO(tfdist.PPO):
    def loss(self, batch, new):
        config = self.config
        clip = rl.clipped_surrogate(new.log_probs, batch["old_log_probs"], batch["advantages"], config.clip_range)
        value = tf.keras.losses.huber(batch["returns"][:, None], new.values[:, None])  # The changed line.
        total = clip + config.value_weight * value - config.entropy_weight * new.entropies
        return tf.reduce_mean(total), {"loss/clip": tf.reduce_mean(clip), "loss/huber": tf.reduce_mean(value)}


tfdist.learn(HuberPPO, "CartPole-v1", preset="cartpole", total_steps=30_000, run_dir="runs/huber")
