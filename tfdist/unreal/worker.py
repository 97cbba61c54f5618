"""A worker's share of the actors, and the unit of work that trains with them."""

import collections
import functools
from typing import Any, NamedTuple, Self

import numpy as np

from tfdist.cluster.worker import Worker, WorkerContext
from tfdist.envs.wrappers import normalisation
from tfdist.errors import UserError
from tfdist.nn.compiler import Compiler
from tfdist.rl.collector import Collector
from tfdist.rl.environments.base import Episode, stack_masks
from tfdist.rl.environments.choice import make_worker_envs
from tfdist.rl.learner import Gradients, Learner
from tfdist.rl.trajectory import Trajectory
from tfdist.unreal.config import UnrealConfig
from tfdist.unreal.environment import OBSERVATION, for_worker_threads, make_environment
from tfdist.unreal.experience import AuxiliaryReplay, Rollout, UnrealBatch
from tfdist.unreal.losses import UnrealLoss
from tfdist.unreal.network import STATE_SIZE, UNITS, UnrealPolicy, make_network

GROUP = "network"
_FILL_STEPS = 1000  # A unit fills for about this many steps, so that a stop need not wait for full replays.
_HOPELESS_DROPS = 1000
_PROBE_STEPS = 100  # The original prints its first thread's policy and value this often.


class _Played(NamedTuple):
    """A row's rollout, with the LSTM's state before it and the policy's outputs at each of its steps."""

    row: int
    rollout: Rollout
    state: np.ndarray
    outputs: dict[str, np.ndarray]

    @classmethod
    def of(cls, steps: list[Trajectory], row: int) -> Self:
        """Joins trajectories of one step each."""
        first, last = steps[0], steps[-1]
        moments = [(first, 0), *((step, 1) for step in steps)]
        rollout = Rollout(
            np.concatenate([step.observations[t, row : row + 1] for step, t in moments]),
            stack_masks([None if step.masks is None else step.masks[t, row] for step, t in moments]),
            bool(last.terminated[0, row]),
            bool(last.truncated[0, row]),
        )
        assert first.states is not None
        outputs = {name: np.array([step.outputs[name][0, row] for step in steps]) for name in first.outputs}
        return cls(row, rollout, first.states[0, row], outputs)


class UnrealWorker(Worker[UnrealConfig]):
    """Each row of its batched environment is one of the original's threads, with its own replay and generator.

    It trains in rounds. Several rows collect a rollout side by side, and then each rollout makes one update.
    """

    def __init__(self, config: UnrealConfig, context: WorkerContext) -> None:
        super().__init__(config, context)
        share = max(1, len(range(context.index, config.parallel_size, context.count)))
        self._rngs = context.rng.spawn(share)
        self._first_rows_steps = 0
        self._scheduled: dict[str, float] = {}  # The values of the user's schedules, which replace the built-in ones.

        settings = for_worker_threads(config) if config.num_workers == 0 and context.count > 1 else config
        seeds = [int(rng.integers(2**31)) for rng in self._rngs]
        envs = make_worker_envs(settings, functools.partial(make_environment, settings), share, seeds.__getitem__)
        self._envs = context.closing(envs)
        self._rngs += context.rng.spawn(len(envs) - share)  # A simulator that fixes its rows may have more.
        self._turns, self._round_size = collections.deque(range(share)), min(len(envs), config.exchange_period)
        self._waiting: list[_Played] = []
        network, replica = make_network(config), context.replicas[GROUP]
        compiler, self._num_actions = Compiler(network, config.kernels), network.num_actions
        self._predictor = compiler.predictor(network.step, replica.snapshot)
        policy = UnrealPolicy(self._predictor, self._num_actions, self._rngs, clip_rewards=config.corrected)
        self._collector = Collector(self._envs, policy, STATE_SIZE)
        capacity = config.experience_history_size if config.replays else 0
        self._replays = [AuxiliaryReplay(capacity, self._num_actions, config.use_pixel_change) for _ in self._rngs]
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
        if self._is_filling():
            result["filled"] = self._fill()
        else:
            while (left := self.config.exchange_period - len(result["updates"])) > 0:
                self._round(min(left, self._round_size), step, result)
        result["findings"] = self._envs.findings()
        return result | {"dropped": sum(replay.dropped for replay in self._replays) - dropped}

    def _collect(self, rows: list[int], steps: int) -> list[_Played]:
        """Plays each row for `steps` steps or to the end of its episode, and adds them to its replay."""
        trajectory = self._collector.collect(steps, rows, until_end=True)
        assert trajectory.states is not None
        played = []
        for n, row in enumerate(rows):
            outputs = {name: array[:, n] for name, array in trajectory.outputs.items()}
            played.append(self._remembered(_Played(row, Rollout.of(trajectory, n), trajectory.states[0, n], outputs)))
        return played

    def _collect_in_lockstep(self) -> tuple[list[_Played], list[Episode]]:
        """`_collect` for rows that cannot wait for each other. A row that ends an episode begins another rollout.

        It takes one step at a time, since a longer trajectory would not keep the final frames of episodes.
        """
        played, episodes = [], []
        begun: dict[int, list[Trajectory]] = collections.defaultdict(list)
        for left in reversed(range(self.config.local_t_max)):
            step = self._collector.collect(1, until_end=True)
            for row in step.valid[0].nonzero()[0].tolist():
                begun[row].append(step)
                if step.ends[0, row] or not left:
                    played.append(self._remembered(_Played.of(begun.pop(row), row)))
            episodes += self._collector.reset(np.flatnonzero(step.ends[0] | ~step.valid[0]))
        return played, episodes

    def _remembered(self, played: _Played) -> _Played:
        if self.config.replays:
            replay = self._replays[played.row]
            replay.add(played.rollout)
            if len(replay) == 1 and replay.dropped >= _HOPELESS_DROPS:
                name = self.config.env_name
                raise UserError(f"every episode of {name} ends at its first step, so nothing can be replayed")
        return played

    def _is_filling(self) -> bool:
        """In lockstep one full replay is enough, because some agent of a game may hardly ever play."""
        return (all if self._envs.in_lockstep else any)(replay.room for replay in self._replays)

    def _fill(self) -> int:
        """Plays without learning, and returns how many replays became full. Learning begins with a new episode.

        Rows in lockstep cannot be reset, and go on with their episodes.
        """
        replays, taken = self._replays, 0
        if self._envs.in_lockstep:
            while taken < _FILL_STEPS and self._is_filling():
                taken += sum(played.rollout.length for played in self._collect_in_lockstep()[0])
            return 0 if self._is_filling() else len(replays)
        chosen = [row for row, replay in enumerate(replays) if replay.room][: self._round_size]
        while taken < _FILL_STEPS and (rows := [row for row in chosen if replays[row].room]):
            steps = min(self.config.local_t_max, *(replays[row].room for row in rows))
            for row, rollout, *_ in self._collect(rows, steps):
                taken += rollout.length
                if rollout.ended or not replays[row].room:
                    self._collector.reset([row])
        return sum(not replays[row].room for row in chosen)

    def _next_rollouts(self, size: int, result: dict[str, Any]) -> list[_Played]:
        """Up to `size` rollouts. Rows in lockstep may give more at once, and the rest then wait for the next round."""
        if not self._envs.in_lockstep:
            rows = list(self._turns)[:size]
            self._turns.rotate(-size)
            return self._collect(rows, self.config.local_t_max)
        if not self._waiting:
            self._waiting, episodes = self._collect_in_lockstep()
            result["episodes"] += [(result["steps"], *episode) for episode in episodes]
        played, self._waiting = self._waiting[:size], self._waiting[size:]
        return played

    def _round(self, size: int, step: int, result: dict[str, Any]) -> None:
        updates = []  # As in the original's threads, each gradient is taken at the weights that chose its actions.
        for row, rollout, state, outputs in self._next_rollouts(size, result):
            # The schedules assume that every other worker has come as far in its unit as this one.
            now = step + result["steps"] * self.context.count
            gradients = self._gradients(row, rollout, state, now)
            updates.append((gradients, self._scheduled.get("learning_rate", self.config.learning_rate(now))))
            result["steps"] += rollout.length
            if rollout.ended and not self._envs.in_lockstep:
                result["episodes"] += [(result["steps"], *episode) for episode in self._collector.reset([row])]
            if row == 0 and self.context.index == 0:
                result["probes"] += self._probes(outputs, rollout.length)
        self._predictor.refresh()
        for gradients, rate in updates:
            result["updates"].append({name: float(x) for name, x in self._learner.apply(gradients, rate).items()})

    def _gradients(self, row: int, rollout: Rollout, state: np.ndarray, step: int) -> Gradients:
        """Of the loss on the rollout, and on a draw from the row's replay for each auxiliary task."""
        config, rng = self.config, self._rngs[row]
        replay = min([self._replays[row], *self._replays], key=lambda replay: replay.room)  # Its own, if that is full.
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

    def _probes(self, outputs: dict[str, np.ndarray], length: int) -> list[tuple[int, np.ndarray, float]]:
        before = self._first_rows_steps
        self._first_rows_steps += length
        times = range(-before % _PROBE_STEPS, length, _PROBE_STEPS)
        return [(before + t, outputs["probabilities"][t], outputs["values"][t]) for t in times]
