"""The flags of `tfdist source_game`."""

import dataclasses

from tfdist.envs.settings import EnvSettings
from tfdist.envs.starcraft.settings import STAND_IN, STARCRAFT, StarCraftSettings
from tfdist.errors import UserError
from tfdist.settings import flag
from tfdist.thought_sc2.config import TRAINED_SUMS, AgentConfig, ThoughtGameConfig
from tfdist.training.config import STAMP, Places

REAL_ADDED_INPUTS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class SourceGameConfig(EnvSettings, AgentConfig, StarCraftSettings):
    """`tfdist source_game`."""

    env_name: str = flag(
        STARCRAFT,
        f"The game: StarCraft II, {STAND_IN}, or any Gymnasium id or module:Id with their spaces.",
        sticky=True,
    )
    max_iters: int = flag(100, "Iterations in all, counting those before a resume.", minimum=0)
    num_for_update: int = flag(100, "Games in an iteration, over the whole cluster.", minimum=1)
    training: bool = flag(True, "False only plays, and reports the win rate.", sticky=True)
    learners: str = flag(
        "auto",
        "Who learns, with --exchange_period=0. all: every worker takes the gradient of a part of each minibatch. "
        "one: the first does it all. auto: whichever of these costs less.",
        choices=("auto", "all", "one"),
    )
    on_server: bool = flag(True, "False is --debug_mode without its printing.", kept=False)

    restore_to: str = flag(
        "source",
        "Which trainer the checkpoint is for. From mini to source is a transfer, if the network has any additions.",
        choices=("mini", "source"),
    )
    load_latest: bool = flag(False, "--restore_model_path means its folder's `latest`, not its `mini`.")
    partial_restore: bool = flag(True, "A transfer loads the layer of the ten base actions too.")

    ob_space_add: int = flag(
        REAL_ADDED_INPUTS, "Added inputs. StarCraft II and the stand-in give 0 or 4.", minimum=0, maximum=100_000
    )
    act_space_add: int = flag(5, "Added actions. StarCraft II and the stand-in know 5.", minimum=0, maximum=100_000)
    add_image: bool = flag(False, "Add the ResNet over the minimap. It needs added inputs.")
    weighted_sum_type: str = flag(
        "AddWeight",
        "How the additions join the trunk: at a twentieth of the whole, as a plain sum, at a trained share of each "
        "unit, or as a gate.",
        choices=("AddWeight", "Add", *TRAINED_SUMS),
        aliases=("weight_type",),
        sticky=True,
    )
    initial_type: str = flag(
        "original", "How fresh weights are drawn: original, normal, xavier or he. Any other word gives zeros."
    )
    decay_steps: int = flag(
        20_000, "With added inputs, the minibatches over which the learning rate falls; 0 keeps it constant.", minimum=0
    )
    final_rate_fraction: float = flag(0.1, "What is left of the learning rate after that.", minimum=0, maximum=1)

    device: str = flag(
        "4,5",
        "Where workers compute: auto, cpu or gpu. The original's GPU numbers, which it ignored, mean auto.",
        per_task=True,
    )
    log_path: str = flag("./logs/", "The original makes this folder and leaves it empty.", inert=True, per_task=True)
    render: bool = flag(False, "The original ignores it too.", inert=True)
    profile: bool = flag(False, "The original ignores it too; see --profile_step.", inert=True)
    trace: bool = flag(False, "The original ignores it too.", inert=True)

    def check_combination(self) -> None:
        super().check_combination()
        if self.env_threads:
            raise UserError("source_game has threads of its own: give --thread_num in place of --env_threads")
        if self.vectorization_mode != "sync":
            raise UserError("source_game steps each game by itself: give --thread_num in place of --vectorization_mode")
        if self.add_image and self.ob_space_add and self.weighted_sum_type in TRAINED_SUMS:
            raise UserError(f"--weighted_sum_type={self.weighted_sum_type} has no place for --add_image")
        if self.learners == "all" and self.exchange_period:
            raise UserError("--learners=all needs --exchange_period=0: with a period, each share has its own learner")
        if self.scale_inputs and self.ob_space_add not in (0, REAL_ADDED_INPUTS):
            raise UserError(
                f"only the real game's 4 added inputs can be scaled, not {self.ob_space_add}: give --scale_inputs=False"
            )

    def default_workers(self) -> int:
        return super().default_workers() if self.on_server else 1

    def default_places(self, command: str) -> Places:
        return Places(f"model/{STAMP}_source", f"logs/{STAMP}_source")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThoughtModelConfig(SourceGameConfig, ThoughtGameConfig):
    """What a loaded checkpoint can be told: the flags of both trainers, since it can play either's game.

    Attributes:
        other_game_steps: `max_agent_steps` in the game that it was not trained in, where the stored one does not hold.
    """

    other_game_steps: int | None = None
