"""`tfdist/ClusterScheduling-v0`: the simulator behind Gymnasium's interface."""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from tfdist.dl2.simulator.cluster import NodeCluster
from tfdist.dl2.simulator.settings import WindowSettings
from tfdist.dl2.simulator.simulation import Simulation
from tfdist.dl2.simulator.traces import generate_trace
from tfdist.dl2.simulator.window import CONTINUED, Window, act, has_choice, new_window, observe, open_window
from tfdist.jit import compiled


class ClusterSchedulingEnv(gymnasium.Env):
    """One step hands out one task, and an episode is one trace.

    Skip, a masked action or a request that does not fit ends the slot. The step that ends it gets the slot's reward,
    plus that of any following slots which leave nothing to decide. `info["action_mask"]` and `action_masks()` tell the
    actions that make sense; the last `info` of a finished trace also has `jct` and `makespan`.

    Args:
        trace: A trace file to play in every episode. Without it, each `reset` generates a trace.
        **settings: `tfdist dl2`'s simulator and window flags, such as `large_scale=False` or `speed_file`.
    """

    def __init__(self, trace: str | Path | None = None, render_mode: None = None, **settings: Any) -> None:
        self._settings = WindowSettings.complete(**settings)
        self._trace = None
        if trace is not None:
            from tfdist.dl2.simulator.trace_file import read_trace  # Only a file needs pandas.

            self._trace = read_trace(trace)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self._settings.state_shape, np.float32)
        self.action_space = gymnasium.spaces.Discrete(self._settings.num_actions)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        settings = self._settings
        trace = self._trace or generate_trace(settings, np.random.RandomState(self.np_random.integers(2**32)))
        self._simulation = Simulation(settings, trace, self.np_random, settings.max_ts_len)
        self._window = new_window(settings, len(trace))
        self._unpaid = self._reach_next_decision()
        return self._observe()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise ValueError(f"action {action!r} is not in {self.action_space}")
        simulation = self._simulation
        reward, self._unpaid = self._unpaid, 0.0
        if not (simulation.over or _act(simulation.cluster, self._window, int(action), self.np_random)):
            reward += simulation.close_slot() + self._reach_next_decision()
        state, info = self._observe()
        if simulation.done:
            outcome = simulation.outcome()
            info.update(jct=outcome.jct, makespan=outcome.makespan)
        return state, self._settings.reward_sign * reward, simulation.done, simulation.abandoned, info

    def action_masks(self) -> np.ndarray:
        """The mask, under the name that sb3-contrib's MaskablePPO looks for."""
        return self._window.mask.copy()

    def _reach_next_decision(self) -> float:
        """Opens slots until one offers a choice, and returns the reward of those before it."""
        simulation, reward = self._simulation, 0.0
        while not simulation.over:
            simulation.open_slot()
            if _open(simulation.cluster, self._window, self.np_random):
                break
            reward += simulation.close_slot()
        return reward

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        cluster = self._simulation.cluster
        # `Discrete.sample(mask=...)` insists on int8.
        info = {"action_mask": self._window.mask.astype(np.int8), "slot": int(cluster.now["slot"])}
        return self._window.state.copy(), info


@compiled
def _open(cluster: NodeCluster, window: Window, rng: np.random.Generator) -> bool:
    """Makes a slot's first observation, and says whether it offers a choice."""
    open_window(cluster, window)
    observe(cluster, window, rng)
    return has_choice(window)


@compiled
def _act(cluster: NodeCluster, window: Window, action: int, rng: np.random.Generator) -> bool:
    """Acts and observes, and says whether the slot goes on."""
    result = act(cluster, window, action)
    observe(cluster, window, rng)
    return result == CONTINUED and has_choice(window)
