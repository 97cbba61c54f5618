"""A worker's share of the actors, and the unit of work that trains with them."""

import collections
import functools
from typing import Any

import numpy as np

from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.envs.wrappers import normalisation
from tfdist.errors import UserError
from tfdist.nn.compiler import Compiler
from tfdist.rl.collector import Collector, Trajectory
from tfdist.rl.learner import Gradients, Learner
from tfdist.rl.worker_envs import make_worker_envs
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.environment import OBSERVATION, make_environment, make_hosted_environment
from tfdist.unreal.experience import AuxiliaryReplay, Rollout, UnrealBatch
from tfdist.unreal.losses import UnrealLoss
from tfdist.unreal.network import STATE_SIZE, UNITS, UnrealPolicy, make_network

GROUP = "network"
_FILL_STEPS = 1000  # A unit fills for about this many steps, so that a stop need not wait for full replays.
_HOPELESS_DROPS = 1000
_PROBE_STEPS = 100  # The original prints its first thread's policy and value this often.


class UnrealWorker(Worker[UnrealConfig]):
    """Each row of its batched environment is one of the original's threads, with its own replay and generator.

    It trains in rounds. Several rows collect a rollout side by side, and then each rollout makes one update.
    """

    def __init__(self, config: UnrealConfig, context: WorkerContext) -> None:
        super().__init__(config, context)
        share = max(1, len(range(context.index, config.parallel_size, context.count)))
        self._turns = collections.deque(range(share))
        self._round_size = min(share, config.exchange_period)
        self._rngs = context.rng.spawn(share)
        self._first_rows_steps = 0
        self._scheduled: dict[str, float] = {}  # The values of the user's schedules, which replace the built-in ones.

        make = make_hosted_environment if config.num_workers == 0 and context.count > 1 else make_environment
        seeds = [int(rng.integers(2**31)) for rng in self._rngs]
        envs = make_worker_envs(config, functools.partial(make, config), share, seeds.__getitem__)
        self._envs = context.closing(envs)
        network, replica = make_network(config), context.replicas[GROUP]
        compiler, self._num_actions = Compiler(network, config.kernels), network.num_actions
        self._predictor = compiler.predictor(network.step, replica.snapshot)
        policy = UnrealPolicy(self._predictor, self._num_actions, self._rngs, clip_rewards=config.corrected)
        self._collector = Collector(self._envs, policy, STATE_SIZE)
        capacity = config.experience_history_size if config.replays else 0
        self._replays = [AuxiliaryReplay(capacity, self._num_actions, config.use_pixel_change) for _ in seeds]
        loss = UnrealLoss(network, config.gamma_pc, config.pixel_change_lambda, corrected=config.corrected)
        self._learner = Learner(loss, compiler, replica, max_norm=config.grad_norm_clip)

        # An update on an empty rollout compiles the learner during start-up. Each unit overwrites the replica anyway.
        empty = Rollout(np.zeros(1, OBSERVATION))
        self._learner.apply(self._gradients(0, empty, np.zeros(STATE_SIZE, np.float32), step=0), rate=0.0)

    def train(
        self, step: int, statistics: normalisation.Statistics | None = None, scheduled: dict[str, float] | None = None
    ) -> dict[str, Any]:
        """Makes `exchange_period` updates from the global step `step`, or goes on filling the replays.

        Returns:
            `steps` taken for learning; the reports of the `updates`; the `episodes` that ended, as (steps so far,
            score, length, success); `probes` of the first actor, as (its own steps, probabilities, value); how many
            replays were `filled`, and how many records they `dropped`; and the environments' `findings`.
        """
        self._envs.begin_unit(statistics)
        self._predictor.refresh()
        self._scheduled = scheduled or {}
        result: dict[str, Any] = {"steps": 0, "updates": [], "episodes": [], "probes": [], "filled": 0}
        dropped = sum(replay.dropped for replay in self._replays)
        if any(replay.room for replay in self._replays):
            result["filled"] = self._fill()
        else:
            while (left := self.config.exchange_period - len(result["updates"])) > 0:
                self._round(min(left, self._round_size), step, result)
        result["findings"] = self._envs.findings()
        return result | {"dropped": sum(replay.dropped for replay in self._replays) - dropped}

    def _collect(self, rows: list[int], steps: int) -> tuple[Trajectory, list[Rollout]]:
        """Plays each row for `steps` steps or to the end of its episode, and adds them to its replay."""
        trajectory = self._collector.collect(steps, rows, until_end=True)
        rollouts = [Rollout.of(trajectory, n) for n in range(len(rows))]
        if self.config.replays:
            for row, rollout in zip(rows, rollouts, strict=True):
                self._replays[row].add(rollout)
        return trajectory, rollouts

    def _fill(self) -> int:
        """Plays without learning, and returns how many replays became full. Learning begins with a new episode."""
        replays, taken = self._replays, 0
        chosen = [row for row, replay in enumerate(replays) if replay.room][: self._round_size]
        while taken < _FILL_STEPS and (rows := [row for row in chosen if replays[row].room]):
            _, rollouts = self._collect(rows, min(self.config.local_t_max, *(replays[row].room for row in rows)))
            for row, rollout in zip(rows, rollouts, strict=True):
                taken += rollout.length
                if rollout.ended or not replays[row].room:
                    self._collector.reset([row])
                if len(replays[row]) == 1 and replays[row].dropped >= _HOPELESS_DROPS:
                    name = self.config.env_name
                    raise UserError(f"every episode of {name} ends at its first step, so nothing can be replayed")
        return sum(not replays[row].room for row in chosen)

    def _round(self, size: int, step: int, result: dict[str, Any]) -> None:
        rows = list(self._turns)[:size]
        self._turns.rotate(-size)
        trajectory, rollouts = self._collect(rows, self.config.local_t_max)
        assert trajectory.states is not None
        updates = []  # As in the original's threads, each gradient is taken at the weights that chose its actions.
        for n, (row, rollout) in enumerate(zip(rows, rollouts, strict=True)):
            # The schedules assume that every other worker has come as far in its unit as this one.
            now = step + result["steps"] * self.context.count
            gradients = self._gradients(row, rollout, trajectory.states[0, n], now)
            updates.append((gradients, self._scheduled.get("learning_rate", self.config.learning_rate(now))))
            result["steps"] += rollout.length
            if rollout.ended:
                result["episodes"] += [(result["steps"], *episode) for episode in self._collector.reset([row])]
            if row == 0 and self.context.index == 0:
                result["probes"] += self._probes(trajectory, n, rollout.length)
        self._predictor.refresh()
        for gradients, rate in updates:
            result["updates"].append({name: float(x) for name, x in self._learner.apply(gradients, rate).items()})

    def _gradients(self, row: int, rollout: Rollout, state: np.ndarray, step: int) -> Gradients:
        """Of the loss on the rollout, and on a draw from the row's replay for each auxiliary task."""
        config, replay, rng = self.config, self._replays[row], self._rngs[row]
        steps, corrected = config.local_t_max, config.corrected
        batch = UnrealBatch(
            rollout.segment(steps, self._num_actions, corrected),
            (state[:UNITS], state[UNITS:]),
            replay.segment(rng, steps, pixel_changes=True, corrected=corrected) if config.use_pixel_change else None,
            replay.segment(rng, steps, pixel_changes=False, corrected=corrected) if config.use_value_replay else None,
            replay.reward_sample(rng, corrected=corrected) if config.use_reward_prediction else None,
        )
        entropy_weight = self._scheduled.get("entropy_weight", config.entropy_weight(step))
        return self._learner.gradients(UnrealLoss.inputs(batch, config.discount(step), entropy_weight))

    def _probes(self, trajectory: Trajectory, n: int, length: int) -> list[tuple[int, np.ndarray, float]]:
        before, outputs = self._first_rows_steps, trajectory.outputs
        self._first_rows_steps += length
        times = range(-before % _PROBE_STEPS, length, _PROBE_STEPS)
        return [(before + t, outputs["probabilities"][t, n], outputs["values"][t, n]) for t in times]
