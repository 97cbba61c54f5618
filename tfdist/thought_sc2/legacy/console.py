"""The original's tags, and what its trainers print."""

from tfdist.console import show
from tfdist.envs.starcraft.spaces import ACTION_NAMES
from tfdist.rl.collector import Trajectory
from tfdist.thought_sc2.rollouts import OUTCOMES, Played
from tfdist.training.hooks import Hook
from tfdist.training.session import Session
from tfdist.training.system import Report

RETURN_TAG = "MiniPolicyNN/PPO/loss/mean_return_dis"
WIN_RATE_TAG = "mean_win_rate_dis"


class IterationLogHook(Hook):
    """One line an iteration, with the losses of its last minibatch."""

    def after_run(self, session: Session, report: Report) -> None:
        losses = "".join(f", {name} {value:.4f}" for name, value in report.data.items() if name != "total")
        level, win_rate = report.extras["difficulty"], report.scalars[WIN_RATE_TAG]
        show(f"iteration {session.step - 1}: level {level}, win rate {win_rate:.3f}{losses}")


class WinRatesHook(Hook):
    """At the end, prints the best, the last and the mean of the iterations' win rates."""

    def after_run(self, session: Session, report: Report) -> None:
        rate, rates = report.scalars[WIN_RATE_TAG], session.state.get("win_rates", {"best": 0.0, "sum": 0.0})
        session.state["win_rates"] = {"best": max(rates["best"], rate), "last": rate, "sum": rates["sum"] + rate}

    def end(self, session: Session) -> None:
        if (rates := session.state.get("win_rates")) and not session.restarting:
            mean = rates["sum"] / session.step
            show(f"Win rate: best {rates['best']:.3f}, last {rates['last']:.3f}, mean {mean:.3f}.")


def show_decisions(played: Played) -> None:
    """Prints every decision, a game at a time, so that those of several workers do not mix."""
    for game, length in enumerate(played.trajectory.lengths):
        lines = [_decision(played.trajectory, t, game) for t in range(length)]
        show("\n".join([*lines, f"Result: {OUTCOMES[played.results[game]]}"]))


def _decision(trajectory: Trajectory, t: int, game: int) -> str:
    obs, action = trajectory.observations["obs"][t, game].astype(int), trajectory.actions[t, game]
    probability, value = trajectory.outputs["probs"][t, game], trajectory.outputs["values"][t, game]
    name = ACTION_NAMES[action] if action < len(ACTION_NAMES) else action
    return (
        f"{t:3d}  minerals {obs[3]:4d}  gas {obs[4]:4d}  supply {obs[6]:3d}/{obs[5]:<3d}  army {obs[7]:2d}  "
        f"value {value:+.3f}  {name:<12} {probability:.2f} {'#' * round(20 * probability)}"
    )
