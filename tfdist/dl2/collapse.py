"""Stopping an actor-critic whose policy has collapsed."""

from tfdist.console import say
from tfdist.dl2.config import DL2Config
from tfdist.dl2.loading import BEST
from tfdist.training.hooks import Hook
from tfdist.training.session import Session
from tfdist.training.system import Report

# In nats. At this entropy the policy takes its likeliest action in about 999 decisions of 1,000.
_LEAST_ENTROPY = 0.01
_PATIENCE_STEPS = 500
_COLLAPSED_STEPS = "dl2_collapsed_steps"


class CollapseHook(Hook):
    """Ends the run once the policy has stayed deterministic for a while.

    Such a policy tries no other action, and the gradient of the action that it is sure of is 0. So more steps are lost.
    """

    def after_run(self, session: Session, report: Report) -> None:
        config: DL2Config = session.config
        if not report.steps or session.step <= config.phase_start("RL") + config.step_train_critic_net:
            return
        # The tag has the original's sign and scale.
        entropy = -report.scalars["Central Policy Entropy"] * config.num_actions
        steps = session.state.get(_COLLAPSED_STEPS, 0) + report.steps if entropy < _LEAST_ENTROPY else 0
        session.state[_COLLAPSED_STEPS] = steps
        if steps >= _PATIENCE_STEPS and not session.should_stop:
            best = session.files.checkpoint(session.run_dir / BEST)
            kept = f"{best} keeps the best policy" if config.val_dataset else "With --val_dataset=0 no best is kept"
            remedy = "Try a lower --learning_rate, or" if config.corrected else "Train with --corrected, or with"
            say(
                f"The policy has collapsed, so the run stops at step {session.step:,}. For {steps:,} steps it has been "
                f"all but certain of every action, which leaves it nothing to learn from. {kept}. {remedy} "
                "--preset=tuned, in another --run_dir."
            )
            session.request_stop()
