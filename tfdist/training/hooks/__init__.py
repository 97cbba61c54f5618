"""Hooks in the style of `MonitoredTrainingSession`. The modules of this package hold tfdist's own."""

from collections.abc import Mapping

from tfdist.training.session import Report, Session


def passed(before: float, now: float, period: float | None) -> bool:
    """Whether a counter that moves in leaps has passed a multiple of `period`. With None it never does."""
    return bool(period and now // period > before // period)


class Hook:
    """Runs on the chief, around every step. Override any of the methods.

    When the coordinator is replaced, a hook gets `begin`, then the attributes that it had at the checkpoint from which
    the run goes on, then `after_create_session`. What must outlast the launch belongs in `session.state`.
    """

    def begin(self) -> None:
        """Before the variables exist."""

    def after_create_session(self, session: Session) -> None:
        """Once the variables are initialised or restored and the workers are ready."""

    def before_run(self, session: Session) -> None:
        """Before each step."""

    def after_run(self, session: Session, report: Report) -> None:
        """After each step. The session's counters already include it."""

    def after_evaluation(self, session: Session, result: Mapping[str, float]) -> None:
        """Once for each evaluation of `--eval_every`, between steps or, for the last ones, before `end`.

        `result` is its line of `evaluations.jsonl`: the `step` and `env_steps` of the weights that were played, which
        the run may have left behind, and the numbers by tag, such as `eval/return`.
        """

    def end(self, session: Session) -> None:
        """After this coordinator's last step, and before the last save. See `session.finished`."""
