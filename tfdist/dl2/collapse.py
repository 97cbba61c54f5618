"""Stopping an actor-critic whose policy has collapsed."""

import collections
import statistics

from tfdist.console import log
from tfdist.dl2.config import DL2Config
from tfdist.jobs.validation import BEST
from tfdist.training.hooks import Hook
from tfdist.training.session import Session
from tfdist.training.system import Report

# In nats. At this entropy the policy takes its likeliest action in about 999 decisions of 1,000.
_LEAST_ENTROPY = 0.01
# The entropy is averaged over so many steps, since even a collapsed policy meets an unfamiliar state now and then.
_WINDOW_STEPS = 500


class CollapseHook(Hook):
    """Ends the run once the policy has stayed deterministic for a while.

    Such a policy tries no other action, and the gradient of the action that it is sure of is 0. So more steps are lost.
    """

    def __init__(self) -> None:
        self._entropies: collections.deque[float] = collections.deque(maxlen=_WINDOW_STEPS)

    def after_run(self, session: Session, report: Report) -> None:
        config: DL2Config = session.config
        if not report.steps or session.step <= config.phase_start("RL") + config.step_train_critic_net:
            return
        # The tag has the original's sign and scale.
        self._entropies += [-report.scalars["Central Policy Entropy"] * config.num_actions] * report.steps
        is_collapsed = len(self._entropies) == _WINDOW_STEPS and statistics.fmean(self._entropies) < _LEAST_ENTROPY
        if is_collapsed and not session.should_stop:
            best = session.files.checkpoint(session.run_dir / BEST)
            kept = f"{best} keeps the best policy" if config.val_dataset else "With --val_dataset=0 no best is kept"
            remedy = "Try a lower --learning_rate, or" if config.corrected else "Train with --corrected, or with"
            log.warning(
                f"The policy has collapsed, so the run stops at step {session.step:,}. For {_WINDOW_STEPS} steps it "
                f"has been all but certain of every action, which leaves it nothing to learn from. {kept}. {remedy} "
                "--preset=tuned, in another --run_dir."
            )
            session.request_stop()
