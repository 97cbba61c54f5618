"""Small environments, checkpoints and batches for the UNREAL tests."""

import gymnasium
import numpy as np

from tfdist.cluster.replica import Replica
from tfdist.nn.compiler import Compiler
from tfdist.rl.learner import Learner
from tfdist.unreal import network
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.losses import UnrealLoss
from tfdist.unreal.trainer import Unreal

BEACON = "tests.unreal.fixtures:unreal-test/Beacon-v0"
CONV1, DENSE = network.names("base_conv", "base_conv1"), network.names("base_lstm", "base_fc1")
POLICY, VALUE = network.names("base_policy", "base_fc_p"), network.names("base_value", "base_fc_v")
LSTM_NAMES = {
    "0.12": ("BasicLSTMCell/Linear/Matrix", "BasicLSTMCell/Linear/Bias"),
    "1.0": ("basic_lstm_cell/weights", "basic_lstm_cell/biases"),
    "1.2": ("basic_lstm_cell/kernel", "basic_lstm_cell/bias"),
}


class Beacon(gymnasium.Env):
    """One of four quarters is lit, and naming it pays `prize`. An episode is `length` steps."""

    observation_space = gymnasium.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, length=20, prize=1.0):
        self.length, self.prize = length, prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._light(), {}

    def step(self, action):
        reward = self.prize * (action == self.lit)
        self.steps += 1
        return self._light(), reward, self.steps == self.length, False, {}

    def _light(self):
        self.lit = int(self.np_random.integers(4))
        return np.eye(4, dtype=np.uint8)[self.lit].reshape(2, 2, 1).repeat(8, 0).repeat(8, 1).repeat(3, 2) * 255


gymnasium.register("unreal-test/Beacon-v0", Beacon)
gymnasium.register("unreal-test/Jackpot-v0", Beacon, kwargs={"length": 7, "prize": 5.0})
gymnasium.register("unreal-test/Instant-v0", Beacon, kwargs={"length": 1})


def gym_config(name, **flags):
    return UnrealConfig.of(env_type="gym", env_name=f"unreal-test/{name}-v0", **{"action_repeat": 1, **flags})


def random_weights(seed=0, num_actions=4, **architecture):
    return network.UnrealNetwork(num_actions, **architecture).initial_weights(seed)


def as_the_original_saved(arrays, tensorflow="1.2", everything=False):
    """The shared weights under one era's names. With `everything`, also the slots and two threads' copies."""
    names = dict(zip(network.LSTM_NAMES, (f"net_-1/base_lstm/{name}" for name in LSTM_NAMES[tensorflow]), strict=True))
    saved = {names.get(name, name): array for name, array in arrays.items()}
    if everything:
        for name, array in list(saved.items()):
            saved[f"{name}/RMSPropApplier"] = np.full_like(array, 0.25)
            saved[f"{name}/RMSPropApplier_1"] = np.zeros_like(array)
            saved.update({name.replace("net_-1", f"net_{thread}"): -array for thread in range(2)})
    return saved


def make_learner(config, arrays, kernels):
    """A learner, its replica, and a predictor of one step, which start from `arrays`: the weights and any slots."""
    (group,) = Unreal.groups(config)
    replica = Replica(group)
    slots = {
        name: arrays.get(group.name_of_slot(name, "RMSProp"), np.ones_like(arrays[name])) for name in group.weights
    }
    replica.load([replica.layout.pack_arrays(arrays), replica.layout.pack_arrays(slots)])
    net = network.make_network(config)
    compiler = Compiler(net, kernels)
    loss = UnrealLoss(net, config.gamma_pc, config.pixel_change_lambda, corrected=config.corrected)
    learner = Learner(loss, compiler, replica, max_norm=config.grad_norm_clip)
    return learner, replica, compiler.predictor(net.step, replica.snapshot)
