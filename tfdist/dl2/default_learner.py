"""The learner of a run that does not choose one: that of `--preset=tuned`."""

from typing import Any

from tfdist.checkpoint import Checkpoint
from tfdist.console import log
from tfdist.dl2.config import DL2Config, LearningSettings
from tfdist.dl2.simulator.settings import SimulatorSettings
from tfdist.settings import flagfiles
from tfdist.settings.registry import ValueParser

# These say how long to train, on which traces and with how many agents, and suit either learner.
_BUDGET_FLAGS = {"tot_num_steps", "val_interval", "checkpoint_interval", "num_agents"}
_BUDGET_FLAGS |= {"train_epoch_size", "tot_train_epochs", "changing_job_types"}
# The actor-critic would ignore these.
_BIDDING_FLAGS = {"bid_temperature", "probe_rate", "target_period", "task_cost"}
_LEARNER_FLAGS = LearningSettings.flags().keys() - SimulatorSettings.flags().keys() - _BUDGET_FLAGS - _BIDDING_FLAGS
_LEARNER_FLAGS |= {"num_uncompleted_job_reward"}


def with_default_learner(config: DL2Config, checkpoint: Checkpoint | None) -> DL2Config:
    """Adds the flags of the tuned preset, unless the user's flags or a checkpoint choose a learner.

    They count as given, so that `flags.txt` holds them. The user's own flags win, as if they followed the preset.
    """
    settled = config.given | config.inherited | config.non_default()
    # A run that starts from another's weights inherits its network, but not how that was trained.
    borrows_bidder = checkpoint is not None and config.bidding and "training_mode" not in config.inherited
    if borrows_bidder:
        is_chosen = bool(config.given & _LEARNER_FLAGS)
    else:
        is_chosen = bool(checkpoint or settled & _LEARNER_FLAGS or not config.corrected)
    if is_chosen:
        return config
    values = _tuned_flags()
    if borrows_bidder:
        log.info("The checkpoint is a bidding policy, so this run trains it by the RL of --preset=tuned.")
        values["training_mode"] = "RL"
    else:
        log.info(
            "No learner was chosen, so this run uses --preset=tuned. --preset=original is the original's actor-critic."
        )
    if "tot_num_steps" in settled:
        values["sl_steps"] = max(min(values["sl_steps"], config.tot_num_steps // 2), 1)
    return config.overridden(**{name: value for name, value in values.items() if name not in settled})


def _tuned_flags() -> dict[str, Any]:
    arguments = flagfiles.read_flagfile(flagfiles.find_preset("dl2", "tuned"))
    pairs = (argument.removeprefix("--").partition("=") for argument in arguments)
    return {name: ValueParser(DL2Config, name).parse(text or "true") for name, _, text in pairs}
