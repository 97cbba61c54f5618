"""The learner of a run that does not choose one: that of `--preset=tuned`."""

from tfdist.checkpoint import Checkpoint
from tfdist.console import log
from tfdist.dl2.config import DL2Config, LearningSettings
from tfdist.dl2.simulator.settings import SimulatorSettings
from tfdist.settings import Sources, arguments

# These say how long to train, on which traces and with how many agents, and suit either learner.
_BUDGET_FLAGS = {"tot_num_steps", "val_interval", "checkpoint_interval", "num_agents"}
_BUDGET_FLAGS |= {"train_epoch_size", "tot_train_epochs", "changing_job_types"}
# The actor-critic would ignore these.
_BIDDING_FLAGS = {"bid_temperature", "probe_rate", "target_period", "task_cost"}
_LEARNER_FLAGS = LearningSettings.flags().keys() - SimulatorSettings.flags().keys() - _BUDGET_FLAGS - _BIDDING_FLAGS
_LEARNER_FLAGS |= {"num_uncompleted_job_reward"}


def with_default_learner(
    config: DL2Config, checkpoint: Checkpoint | None, sources: Sources[DL2Config]
) -> Sources[DL2Config]:
    """Puts the tuned preset below the user's flags, unless those or a checkpoint choose a learner."""
    preset = arguments.parse_values(DL2Config, ["--preset=tuned"], "dl2")
    budget = sources.fill(config, tot_num_steps=preset["tot_num_steps"]).tot_num_steps
    preset["sl_steps"] = max(min(preset["sl_steps"], budget // 2), 1)
    if checkpoint and config.bidding:
        # A run that starts from another's weights inherits their sticky flags, which do not say how to train them.
        unless = [name for name in _LEARNER_FLAGS if not config.flags()[name].sticky]
        tuned = sources.preferring(preset | {"training_mode": "RL"}, unless=unless)
        note = "The checkpoint is a bidding policy, so this run trains it by the RL of --preset=tuned."
    else:
        tuned = sources if checkpoint or not config.corrected else sources.preferring(preset, unless=_LEARNER_FLAGS)
        note = (
            "No learner was chosen, so this run uses --preset=tuned. --preset=original is the original's actor-critic."
        )
    if tuned is not sources:
        log.info(note)
    return tuned
