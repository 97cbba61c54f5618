"""The flags of `tfdist dl2` and `tfdist dl2_compare`."""

import dataclasses
from pathlib import Path
from typing import Self

from tfdist.dl2.settings import LearningSettings, PolicySettings
from tfdist.envs.scheduling.settings import SimulatorSettings
from tfdist.errors import UserError
from tfdist.settings import flag
from tfdist.settings.flagfiles import flag_line
from tfdist.training.config import Places, TrainingConfig

_MAX_SEED = 2**32 - 1
_MAX_TRACES = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class DL2Config(LearningSettings, TrainingConfig):
    """A training run."""

    synchronous: bool = flag(True, "Average the agents' updates, as train.py did. False is train_a3c.py.")
    exchange_period: int = flag(
        25, "Steps that an agent takes on its own copy of the weights. 1 is the original's protocol.", minimum=1
    )
    policy_nn_model: str | None = flag(None, "A checkpoint to start the policy from.", per_task=True)
    value_nn_model: str | None = flag(None, "A checkpoint to start the critic from.", per_task=True)

    seed: int = flag(
        9973,
        "Seeds the traces and all sampling, and the weights too.",
        minimum=0,
        maximum=_MAX_SEED,
        aliases=("np_seed",),
    )
    tf_seed: int = flag(53, "Seeds the weights. Default: --seed, if that is given.", minimum=0, maximum=_MAX_SEED)
    val_seed: int | None = flag(None, "Seeds the validation traces. Default: --seed.", minimum=0, maximum=_MAX_SEED)
    trace_seed: int = flag(103, "Traces follow --seed.", inert=True)
    randomness: bool = flag(False, "Draw --seed at random. flags.txt records it.")
    corrected: bool = flag(False, "Repair the original's defects that change results.", sticky=True)

    val_dataset: int = flag(10, "Validation traces. With 0 there is no validation.", minimum=0, maximum=_MAX_TRACES)
    skip_first_val: bool = flag(False, "Do not validate before the first step.")
    val_on_master: bool = flag(True, "Validate on the chief's cores. False hands the traces to the workers.")

    experiment_name: str | None = flag(
        None,
        "The folder for text files, in place of backup. It turns off per-agent tags and histograms.",
        per_task=True,
    )
    model_dir: str = flag("Models/", "Without --run_dir, the folder for checkpoints.", per_task=True)
    summary_dir: str = flag("TensorBoard/", "Without --run_dir, the folder for events.", per_task=True)
    save_value_model: bool = flag(True, "Write value_*.ckpt files. With --value_nn_model: false.")
    max_num_checkpoints: int = flag(10, "Checkpoints to keep of each network. 0 keeps all.", minimum=0)
    log_mode: str = flag(
        "INFO",
        "ERROR prints no validation results. DEBUG adds every 50th validation decision to TensorBoard.",
        choices=("ERROR", "INFO", "DEBUG"),
    )
    disp_interval: int = flag(50, "Steps between points of the learning rate's curve.", minimum=1)
    visual_gw_interval: int = flag(1000, "Steps between histograms of weights and gradients.", minimum=1)
    num_record_agents: int = flag(2, "Agents that have tags of their own.", minimum=0)

    def default_workers(self) -> int:
        return self.num_agents

    def default_places(self, command: str) -> Places:
        """A folder for each mode, so that an RL run after an SL run does not resume it."""
        name = self.training_mode.lower()
        if self.experiment_name:
            name = f"{Path(self.experiment_name).name}_{name}"
        return Places(str(Path(self.model_dir, name)), str(Path(self.summary_dir, name)))

    def resolved(self) -> Self:
        settings = super().resolved()
        if self.value_nn_model and not self.has_critic:
            raise UserError("--value_nn_model has no use: these flags train no critic.")
        if self.randomness and "seed" in self.given:
            raise UserError("--randomness and --seed exclude each other.")
        if "seed" in self.given or self.randomness:
            settings = settings.with_defaults(tf_seed=self.seed)
        return settings.with_defaults(save_value_model=not self.value_nn_model)

    @property
    def validation_seed(self) -> int:
        """What the validation traces are drawn from."""
        return self.seed if self.val_seed is None else self.val_seed

    def comparison_flags(self) -> str:
        """What makes `dl2_compare` use this run's simulator, on traces that played no part in the run."""
        given = [name for name in SimulatorSettings.flags() if name in self.given]
        values = {name: getattr(self, name) for name in given} | {"seed": (self.validation_seed + 1) % _MAX_SEED}
        return " ".join(flag_line(name, value) for name, value in values.items())


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareConfig(PolicySettings):
    """A comparison of schedulers. The window and network flags matter only for a checkpoint of the original."""

    trace: str | None = flag(None, "Your own workload, as CSV or JSON. Without it, generated traces.")
    checkpoint: str | None = flag(None, "A policy to run beside the baselines. A run's folder means its best.")
    val_dataset: int = flag(10, "How many traces to generate.", minimum=1, maximum=_MAX_TRACES)
    seed: int = flag(9973, "Seeds the traces and all sampling.", minimum=0, maximum=_MAX_SEED, aliases=("np_seed",))
    json: bool = flag(False, "Print JSON in place of the table.")
    plot: str | None = flag(None, "Draw the JCTs and the cluster's use into this image file.")
