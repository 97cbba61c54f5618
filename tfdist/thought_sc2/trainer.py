"""An iteration of either Thought-SC2 trainer: collect, a barrier, update, report."""

import abc
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tfdist.checkpoint import Checkpoint, finding, load
from tfdist.cluster.groups import Group
from tfdist.console import say, show
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays, Layout
from tfdist.nn.optimizers import Adam
from tfdist.rl import episodes
from tfdist.thought_sc2 import network, scaling
from tfdist.thought_sc2.config import AgentConfig
from tfdist.thought_sc2.legacy import checkpoints
from tfdist.thought_sc2.worker import FIXED, OLD, TRAINED, minibatch_steps
from tfdist.training.best import KeepBestHook
from tfdist.training.hooks import Hook
from tfdist.training.session import NotFiniteError, Session
from tfdist.training.system import Report, System

C = TypeVar("C", bound=AgentConfig)

RETURN_TAG = "MiniPolicyNN/PPO/loss/mean_return_dis"
WIN_RATE_TAG = "mean_win_rate_dis"
_HISTOGRAM_PERIOD = 10
_INT32_MAX = 2**31 - 1


class AgentTrainer(System[C]):
    """`session.state` has `games`, `minibatches` (the original's `global_step`) and the last iteration's `tally`."""

    iterations = True

    def __init__(self, config: C) -> None:
        super().__init__(config)
        groups = {group.name: group for group in self.groups(config)}
        self._layout = Layout(groups[TRAINED].weights)
        self._policy_groups = [name for name in groups if name != OLD]

    @classmethod
    def warm_start(cls, config: C) -> Checkpoint | None:
        if not config.restore_model_path:
            if config.restore_model and "restore_model" in config.given:
                raise UserError("--restore_model needs --restore_model_path: the original's default was never shipped")
            return None
        if not config.restore_model:
            say(f"--restore_model is False, so {config.restore_model_path} is not loaded.")
            return None
        path = Path(config.restore_model_path).expanduser()
        prefix = path / cls.restore_prefix(config)
        return load(
            prefix if finding.files_of(prefix) else path, rename=config.rename, ignore_unused=config.ignore_unused
        )

    @classmethod
    def restore_prefix(cls, config: C) -> str:
        """Which checkpoint of a folder `--restore_model_path` means."""
        return "mini"

    @classmethod
    def groups(cls, config: C) -> Sequence[Group]:
        weights = network.initial_weights(config)
        trained = {name: array for name, array in weights.items() if network.is_trained(name, config)}
        fixed = {name: array for name, array in weights.items() if name not in trained}
        policy = Group(
            TRAINED,
            trained,
            Adam(epsilon=config.adam_epsilon),
            apply_on_ps=config.exchange_period == 1,
            slot_name="MiniPolicyNN/PPO/{variable}/{slot}",
            power_name="MiniPolicyNN/PPO/{power}",
        )
        old = Group(OLD, {network.old_name(name): array for name, array in weights.items()})
        return [policy, Group(FIXED, fixed), old] if fixed else [policy, old]

    def restore(self, checkpoint: Checkpoint, resuming: bool) -> Checkpoint:
        checkpoint = checkpoints.modernise(checkpoint)
        arrays = checkpoint.arrays
        twins = {network.old_name(name): array for name, array in arrays.items() if name.startswith(network.POLICY)}
        state = {"minibatches": int(arrays.get("global_step", 0)), **checkpoint.state}
        return checkpoint.replace(arrays=scaling.from_raw({**twins, **arrays}, self.config), state=state)

    def checkpoint_arrays(self, session: Session, arrays: Arrays) -> Arrays:
        wins, games, returns, shares = session.state.get("tally", (0, 0, 0, 0))
        iteration = max(session.step - 1, 0)
        floats = {
            "results_sum": wins,
            "game_num": games,
            "MiniPolicyNN/PPO/train_inp/returns_sum": returns,
            "MiniPolicyNN/PPO/train_inp/proc_num": shares,
            "global_steps": iteration,  # What add_bn calls `iter_steps`.
        }
        whole = {"iter_steps": iteration, "global_step": min(session.state.get("minibatches", 0), _INT32_MAX)}
        return {
            **scaling.to_raw(arrays, self.config),
            **{name: np.array(value, np.float32) for name, value in floats.items()},
            **{name: np.array(value, np.int32) for name, value in whole.items()},
        }

    def evaluation_command(self, run_dir: str) -> str:
        return f"tfdist evaluate {run_dir}"

    @abc.abstractmethod
    def difficulty(self, session: Session) -> int:
        """The level of this iteration's games."""

    def learning_rates(self, minibatches: np.ndarray) -> np.ndarray:
        """The rate of each minibatch step, given how many came before it."""
        return np.full(minibatches.shape, self.config.learning_rate, np.float32)

    def step(self, session: Session) -> Report:
        difficulty = self.difficulty(session)
        weights = {name: array for group in self._policy_groups for name, array in session.read(group).items()}
        session.assign(OLD, {network.old_name(name): array for name, array in weights.items()})
        shares = self.collect(session, difficulty)
        samples = [share["samples"] for share in shares]
        losses, minibatches = self.update(session, samples)

        results = np.concatenate([share["results"] for share in shares])
        wins, returns = int((results > 0).sum()), sum(share["mean_return"] for share in shares)
        state = session.state
        state["tally"] = [wins, len(results), returns, len(shares)]
        state["games"] = state.get("games", 0) + len(results)
        state["minibatches"] = state.get("minibatches", 0) + minibatches
        ended = episodes.record(state, np.concatenate([share["episodes"] for share in shares]))
        if (gradient := losses.pop("gradient", None)) is not None and session.step % _HISTOGRAM_PERIOD == 0:
            self._write_histograms(session, gradient)
        return Report(
            env_steps=sum(len(share["actions"]) for share in samples),
            scalars={RETURN_TAG: returns / (len(shares) + 0.0001), WIN_RATE_TAG: wins / len(results), **ended},
            extras={"difficulty": difficulty, "win_rate": wins / len(results), "games": state["games"]},
            data=losses,
        )

    def collect(self, session: Session, difficulty: int) -> list[dict[str, Any]]:
        """Plays exactly `num_for_update` games. A share's seed does not depend on which worker plays it."""
        config = self.config
        sizes = map(len, np.array_split(range(config.num_for_update), min(config.parallel, config.num_for_update)))
        shares = [{"games": size, "seed": [config.seed, session.step, i]} for i, size in enumerate(sizes)]
        units = [
            session.submit(
                "collect", reads=self._policy_groups, shares=[shares[i] for i in part], difficulty=difficulty
            )
            for part in np.array_split(range(len(shares)), min(self.collection_units(session), len(shares)))
        ]
        return [share for result in session.wait(units) for share in result]

    def collection_units(self, session: Session) -> int:
        """Into how many units the shares are bundled: few, where a worker plays a bundle as one batch."""
        return session.workers

    def update(self, session: Session, shares: Sequence[Arrays]) -> tuple[dict[str, Any], int]:
        """Runs every share's minibatches. Returns the losses of the last one, and how many there were."""
        config = self.config
        steps = [minibatch_steps(len(samples["actions"]), config) for samples in shares]
        period = config.exchange_period or max(steps)
        done = first = session.state.get("minibatches", 0)
        for offset in range(0, max(steps), period):
            jobs = []
            for i, samples in enumerate(shares):
                if (count := min(period, steps[i] - offset)) > 0:
                    rates = self.learning_rates(np.arange(done, done + count))
                    jobs.append(
                        {"samples": samples, "rates": rates, "seed": [config.seed, session.step, i, offset + 1]}
                    )
                    done += count
            losses = self.run_jobs(session, jobs)
        if not np.isfinite(losses["total"]):
            raise NotFiniteError("the loss", session.step)
        return losses, done - first

    def run_jobs(self, session: Session, jobs: list[dict[str, Any]]) -> dict[str, Any]:
        """Has the workers do one exchange period of every share. Returns the losses of the last."""
        # Shares that take turns need no trip to the ps in between, so they are one unit.
        bundles = [[job] for job in jobs] if self.config.exchange_period else [jobs]
        units = [session.submit("update", reads=[OLD], trains=self._policy_groups, jobs=bundle) for bundle in bundles]
        return session.wait(units)[-1]

    def _write_histograms(self, session: Session, gradient: np.ndarray) -> None:
        for name, values in self._layout.unpack_arrays(gradient).items():
            if "batch_norm" not in name:
                session.summaries.histogram(f"{name}/gradient", values, step=session.step)


class IterationLogHook(Hook):
    """One line an iteration, with the losses of its last minibatch."""

    def after_run(self, session: Session, report: Report) -> None:
        losses = "".join(f", {name} {value:.4f}" for name, value in report.data.items() if name != "total")
        level, win_rate = report.extras["difficulty"], report.scalars[WIN_RATE_TAG]
        show(f"iteration {session.step - 1}: level {level}, win rate {win_rate:.3f}{losses}")


def keep_best_hook() -> Hook:
    """Saves `mini` when an iteration is the best so far, by level and then win rate."""

    def rank(report: Report) -> list[float]:
        return [report.extras["difficulty"], report.scalars[WIN_RATE_TAG]]

    return KeepBestHook("mini", "best", operator.ge, rank=rank, select=_as_played)


def _as_played(arrays: Arrays) -> Arrays:
    """The weights that earned the win rate are those from before the update, which the old policy still has."""
    return {
        name: arrays[network.old_name(name)] if name.startswith(network.POLICY) else array
        for name, array in arrays.items()
    }
