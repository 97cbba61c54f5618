"""What the original prints and writes for TensorBoard, in training and with `--is_train=False`."""

from __future__ import annotations

import collections
import dataclasses
import math
import statistics

import numpy as np

from tfdist.async_q.config import AsyncQConfig
from tfdist.async_q.inference import AsyncQModel
from tfdist.async_q.legacy import directories
from tfdist.checkpoint import load
from tfdist.console import log, show
from tfdist.rl.model import Trial
from tfdist.rl.trajectory import Trajectory
from tfdist.settings import Sources
from tfdist.training.hooks import Hook, passed
from tfdist.training.session import NotFiniteError, Session
from tfdist.training.system import Report

_RATE_EVERY_STEPS = 100
_RULE = "=" * 30


@dataclasses.dataclass
class Tally:
    """Sums for the original's report. A worker adds up a unit's rollouts, and the chief adds up the units."""

    reward: float = 0.0
    updates: int = 0
    loss: float = 0.0
    q: float = 0.0
    actions: list[int] = dataclasses.field(default_factory=list)
    returns: list[float] = dataclasses.field(default_factory=list)

    @property
    def steps(self) -> int:
        return len(self.actions)

    def add(self, other: Tally) -> None:
        """Adds `other`'s sums to these."""
        for name, value in vars(other).items():
            vars(self)[name] += value


class Reporter:
    """Tallies a worker's rollouts.

    Unless `corrected`, it counts as the original does: each life is an episode, whose last action and reward read 0.
    """

    def __init__(self, actors: int, corrected: bool) -> None:
        self._corrected = corrected
        self._lives = np.zeros(actors)  # The score of each actor's life so far.

    def count(self, rollout: Trajectory, loss: float, mean_q: float) -> Tally:
        actions, scores, returns = rollout.actions, rollout.scores, [episode.score for episode in rollout.episodes]
        if not self._corrected:
            ends = rollout.ends & rollout.valid
            actions, scores, returns = np.where(ends, 0, actions), np.where(ends, 0, scores), []
            for scores_t, ends_t in zip(scores, ends, strict=True):
                self._lives += scores_t
                returns += self._lives[ends_t].tolist()
                self._lives[ends_t] = 0
        return Tally(float(scores.sum()), 1, loss, mean_q, actions[rollout.valid].tolist(), returns)


class ReportHook(Hook):
    """Every `--test_step` steps, sums up what all workers have done, for TensorBoard and the console."""

    def begin(self) -> None:
        self._window = Tally()

    def after_run(self, session: Session, report: Report) -> None:
        if not math.isfinite(report.data.loss):
            raise NotFiniteError("the loss", session.step)
        self._window.add(report.data)
        if passed(session.step - report.steps, session.step, session.config.test_step):
            self._report(session)

    def end(self, session: Session) -> None:
        if self._window.steps:
            self._report(session)

    def _report(self, session: Session) -> None:
        config, window, self._window = session.config, self._window, Tally()
        reward, loss, q = window.reward / window.steps, window.loss / window.updates, window.q / window.updates
        returns = window.returns or [0.0]
        mean, best, worst, games = statistics.fmean(returns), max(returns), min(returns), len(window.returns)
        scalars = {
            "average.reward": reward,
            "average.loss": loss,
            "average.q": q,
            "episode.max reward": best,
            "episode.min reward": worst,
            "episode.avg reward": mean,
            "episode.num of game": games,
            "training.learning_rate": session.system.scheduled_rate(session.step, session.state),
        }
        for tag, value in scalars.items():
            session.summaries.scalar(f"{config.env_name}-{config.env_type}/{tag}", value)
        session.summaries.histogram("episode.rewards", window.returns)
        session.summaries.histogram("episode.actions", window.actions)
        show(
            f"\navg_r: {reward:.4f}, avg_l: {loss:.6f}, avg_q: {q:3.6f}, "
            f"avg_ep_r: {mean:.4f}, max_ep_r: {best:.4f}, min_ep_r: {worst:.4f}, # game: {games:d}"
        )


class StepRateHook(Hook):
    """Writes the step rate every 100 steps, or with each result if those are further apart."""

    def after_create_session(self, session: Session) -> None:
        # Workers' results arrive in bunches, so the rate is measured over several results of every worker.
        self._marks = collections.deque([(session.step, session.seconds)], maxlen=4 * session.workers)

    def after_run(self, session: Session, report: Report) -> None:
        if passed(session.step - report.steps, session.step, _RATE_EVERY_STEPS):
            step, seconds = self._marks[0]
            session.summaries.scalar(session.system.step_rate_tag, (session.step - step) / (session.seconds - seconds))
            self._marks.append((session.step, session.seconds))


def play_mode(sources: Sources[AsyncQConfig]) -> None:
    """Plays the run's newest checkpoint in this process, and prints the best score so far after each game."""
    config = sources.resolve()
    if config.job_name == "ps":
        log.info("Playing needs no parameter server, so this one has nothing to do.")
        return
    checkpoint = load(directories.locate(config), rename=config.rename, ignore_unused=config.ignore_unused)
    model = AsyncQModel.load(checkpoint, sources).for_evaluation()
    config = model.config
    log.info(f"Loaded {checkpoint.path}.")
    best_score, best_episode = -math.inf, 0
    for episode, (score, _, cut_off, _) in enumerate(model.play(Trial(config.n_episode, config.seed))):
        if cut_off:
            log.warning(f"episode {episode} was cut off by --n_step={config.n_step}.")
        if score > best_score:
            best_score, best_episode = score, episode
        show(f"{_RULE}\n [{best_episode}] Best reward : {int(best_score)}\n{_RULE}")
