"""The lines that the original prints while it trains."""

from tfdist.console import show
from tfdist.training.hooks import Hook
from tfdist.training.session import Session
from tfdist.training.system import Report

_PERFORMANCE_STEPS = 1000


class ConsoleHook(Hook):
    """Prints the workers' reports in the original's words. Where only its thread 0 printed, the first actor does."""

    def after_create_session(self, session: Session) -> None:
        show("Press Ctrl+C to stop")

    def after_run(self, session: Session, report: Report) -> None:
        lines = ["Replay buffer filled"] * report.data["filled"]
        lines += ["Terminal frames continued."] * report.data["dropped"]
        lines += [f"score={score:.10g}" for _, score, *_ in report.data["episodes"]]
        for own_steps, probabilities, value in report.data["probes"]:
            lines += [f"pi={probabilities}", f" V={value:.6g}"]
            if own_steps and own_steps % _PERFORMANCE_STEPS == 0:
                lines.append(performance_line(session.step, session.seconds))
        if lines:
            show("\n".join(lines))


def performance_line(step: int, seconds: float) -> str:
    """The speed over the whole run, filling the replay buffers included."""
    rate = step / seconds
    return f"### Performance : {step} STEPS in {seconds:.0f} sec. {rate:.0f} STEPS/sec. {rate * 0.0036:.2f}M STEPS/hour"
