"""An environment with a level that a hook can set, and the script of a run with a curriculum."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np

import tfdist


class Levels(gymnasium.Env):
    """An episode has four steps. It is played at the level that its reset found, which is also its return."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, level=0, shape=(2,), sleep=0.0, resets=None):
        self.level, self.sleep, self.resets, self.note = level, sleep, resets, None
        self.observation_space = gymnasium.spaces.Box(0, 255, tuple(shape), np.uint8 if len(shape) == 3 else np.float32)

    @property
    def level(self):
        return self._level

    @level.setter
    def level(self, level):
        if level < 0:
            raise ValueError("no level is negative")
        self._level = level

    def reset(self, *, seed=None, options=None):
        self._played, self._steps = self.level, 0
        if self.resets:
            with Path(self.resets, str(os.getpid())).open("a") as file:
                print(self.level, file=file)
        return self.observation_space.low, {}

    def step(self, action):
        if self.sleep:
            time.sleep(self.sleep)
        self._steps += 1
        info = {"difficulty": self._played, "label": "text"}
        return self.observation_space.low, self._played / 4, self._steps == 4, False, info

    def scaled(self, factor, offset=0):
        return self.level * factor + offset


class Curriculum(tfdist.Hook):
    """Raises the level once, after the run's first evaluation. Nothing sets it again after a fault or a resume."""

    def after_evaluation(self, session, result):
        if not session.state.get("is_raised"):
            session.state["is_raised"] = True
            session.envs.set_attr("level", 3)

    def after_run(self, session, report):
        if (stop := session.run_dir / "stop").exists():
            stop.unlink()
            session.request_stop()


if __name__ == "__main__":
    tfdist.main(tfdist.PPO, hooks=[Curriculum()])
