"""An environment that hangs where a file says, and a system that does little but step it."""

import os

import ale_py  # noqa: F401 (or the first constructor would import it, on the clock)
from gymnasium.envs.classic_control import CartPoleEnv

import tfdist
from tests.toy import Counter, Toy, pass_through
from tfdist.envs.factory import make_env

SLEEP = "time.sleep(600)"
RETRY = "while True:\n try: time.sleep(600)\n except Exception: pass"
# The C library's `system` waits through signals. A `PyDLL` keeps Python's lock meanwhile.
IN_C = "import ctypes; ctypes.CDLL(None).system(b'exec sleep 600')"
HOLD_THE_LOCK = "import ctypes; ctypes.PyDLL(None).system(b'exec sleep 600')"


class Hanging(CartPoleEnv):
    def __init__(self):
        self.control = os.environ["HANGING"]
        pass_through("constructor", self.control)
        super().__init__()

    def reset(self, **keywords):
        pass_through("reset", self.control)
        return super().reset(**keywords)

    def step(self, action):
        pass_through("step", self.control)
        return super().step(action)

    def close(self):
        pass_through("close", self.control)


class Player(Counter):
    def __init__(self, config, context):
        super().__init__(config, context)
        self.env = context.closing(make_env("tests.cluster.hanging:Hanging"))

    def collect(self):
        self.env.reset()
        self.env.step(0)
        return super().collect()


class Playing(Toy):
    worker_class = Player


if __name__ == "__main__":
    tfdist.main(Playing)
