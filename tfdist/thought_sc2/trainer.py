"""What both Thought-SC2 trainers do in an iteration: play all its games, then update on them, and report."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tfdist.checkpoint import Checkpoint
from tfdist.cluster.groups import Group
from tfdist.nn.layout import Arrays, Layout
from tfdist.nn.optimizers import Adam
from tfdist.rl import episodes
from tfdist.rl.system import ModelSystem
from tfdist.thought_sc2 import input_scale, legacy, network
from tfdist.thought_sc2.config import AgentConfig
from tfdist.thought_sc2.inference import ThoughtModel
from tfdist.thought_sc2.worker import FIXED, OLD, TRAINED, minibatch_steps
from tfdist.training.session import NotFiniteError, Session
from tfdist.training.system import Report

C = TypeVar("C", bound=AgentConfig)

_HISTOGRAM_PERIOD = 10


class AgentTrainer(ModelSystem[C]):
    """Divides an iteration's games into `--parallel` shares, each of which one of the original's processes would play.

    `session.state` has `games`, `minibatches` (the original's `global_step`) and the last iteration's `tally`.
    """

    iterations = True
    model_class = ThoughtModel
    state_types = ModelSystem.state_types | {
        **dict.fromkeys(["games", "minibatches", "difficulty"], int),
        "tally": tuple[float, float, float, float],
        "win_rates": {"best": float, "last": float, "sum": float},
        "best": list[float],
    }

    def __init__(self, config: C) -> None:
        super().__init__(config)
        groups = {group.name: group for group in self.groups(config)}
        self._layout = Layout(groups[TRAINED].weights)
        self._policy_groups = [name for name in groups if name != OLD]

    @classmethod
    def groups(cls, config: C) -> Sequence[Group]:
        weights = network.initial_weights(config)
        trained = {name: array for name, array in weights.items() if network.is_trained(name, config.freeze_head)}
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
        checkpoint = legacy.modernise(checkpoint)
        arrays = checkpoint.arrays
        old_policy = {
            network.old_name(name): array for name, array in arrays.items() if name.startswith(network.POLICY)
        }
        state = {"minibatches": int(arrays.get("global_step", 0)), **checkpoint.state}
        return checkpoint.replace(
            arrays=input_scale.from_raw({**old_policy, **arrays}, self.config.scale_inputs), state=state
        )

    def checkpoint_arrays(self, session: Session, arrays: Arrays) -> Arrays:
        if self.config.network == "2019":
            arrays = legacy.with_2019_names(arrays)
        return {**input_scale.to_raw(arrays, self.config.scale_inputs), **legacy.counters(session)}

    @abc.abstractmethod
    def difficulty(self, session: Session) -> int:
        """The level of this iteration's games."""

    def learning_rates(self, minibatches: np.ndarray) -> np.ndarray:
        """The rate of each minibatch step, given how many came before it."""
        return np.full(minibatches.shape, self.config.learning_rate, np.float32)

    def scheduled_rate(self, step: int, state: Mapping[str, Any]) -> float:
        return float(self.learning_rates(np.array(state.get("minibatches", 0))))

    def step(self, session: Session) -> Report:
        difficulty = self.difficulty(session)
        weights = {name: array for group in self._policy_groups for name, array in session.read(group).items()}
        session.assign(OLD, {network.old_name(name): array for name, array in weights.items()})
        shares = self.collect(session, self._shares(session), difficulty)
        losses, minibatches = self.update(session, shares)

        results = np.concatenate([share["results"] for share in shares])
        wins, returns = int((results > 0).sum()), sum(share["mean_return"] for share in shares)
        state = session.state
        state["tally"] = [wins, len(results), returns, len(shares)]
        state["games"] = state.get("games", 0) + len(results)
        state["minibatches"] = state.get("minibatches", 0) + minibatches
        games = np.concatenate([share["episodes"] for share in shares])
        ended = episodes.record(state, games)
        if (gradient := losses.pop("gradient", None)) is not None and session.step % _HISTOGRAM_PERIOD == 0:
            self._write_histograms(session, gradient)
        mean_return = returns / (len(shares) + 0.0001)  # The original adds this to the divisor.
        return Report(
            env_steps=int(games[:, 1].sum()),
            scalars={legacy.RETURN_TAG: mean_return, legacy.WIN_RATE_TAG: wins / len(results), **ended},
            extras={"difficulty": difficulty, "win_rate": wins / len(results), "games": state["games"]},
            data=losses,
        )

    def _shares(self, session: Session) -> list[dict[str, Any]]:
        """Divides `num_for_update` games into shares, whose seeds do not depend on which worker plays them."""
        config = self.config
        sizes = map(len, np.array_split(range(config.num_for_update), min(config.parallel, config.num_for_update)))
        return [{"games": size, "seed": [config.seed, session.step, i]} for i, size in enumerate(sizes)]

    def collect(self, session: Session, shares: list[dict[str, Any]], difficulty: int) -> list[dict[str, Any]]:
        """Has the workers play the shares."""
        # A worker plays all the shares of a unit as one batch. With minimaps each share is a unit of its own, because
        # it has about 100 MB and a result must stay below 2 GB.
        count = len(shares) if self.config.add_image else min(session.workers, len(shares))
        units = [
            session.submit(
                "collect", reads=self._policy_groups, shares=[shares[i] for i in part], difficulty=difficulty
            )
            for part in np.array_split(range(len(shares)), count)
        ]
        return [share for result in session.wait(units) for share in result]

    def update(self, session: Session, shares: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], int]:
        """Runs every share's minibatches. Returns the losses of the last one, and how many there were."""
        config = self.config
        steps = [minibatch_steps(share["size"], config) for share in shares]
        period = config.exchange_period or max(steps)
        done = first = session.state.get("minibatches", 0)
        for offset in range(0, max(steps), period):
            jobs = []
            for i, share in enumerate(shares):
                if (count := min(period, steps[i] - offset)) > 0:
                    rates = self.learning_rates(np.arange(done, done + count))
                    seed = [config.seed, session.step, i, offset + 1]
                    jobs.append({"samples": share["samples"], "size": share["size"], "rates": rates, "seed": seed})
                    done += count
            losses = self.run_jobs(session, jobs)
        if not np.isfinite(losses["total"]):
            raise NotFiniteError("the loss", session.step)
        return losses, done - first

    def run_jobs(self, session: Session, jobs: list[dict[str, Any]]) -> dict[str, Any]:
        """Has the workers take every share's steps of one exchange period. Returns the last step's losses."""
        # Without an exchange period the shares take turns on one worker, so all their jobs are one unit.
        bundles = [[job] for job in jobs] if self.config.exchange_period else [jobs]
        units = [session.submit("update", reads=[OLD], trains=self._policy_groups, jobs=bundle) for bundle in bundles]
        return session.wait(units)[-1]

    def _write_histograms(self, session: Session, gradient: np.ndarray) -> None:
        for name, values in self._layout.unpack_arrays(gradient).items():
            if "batch_norm" not in name:
                session.summaries.histogram(f"{name}/gradient", values, step=session.step)
