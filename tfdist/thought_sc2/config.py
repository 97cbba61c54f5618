"""The flags of Thought-SC2's trainers."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from tfdist.cluster.config import LocalShape
from tfdist.errors import UserError
from tfdist.limits import MAX_ENVIRONMENTS
from tfdist.settings import Sources, flag
from tfdist.training.config import STAMP, Places, TrainingConfig

TRAINED_SUMS = ("AdaptiveWeight", "AttentionWeight")  # Each is also the name of its variables.
ORIGINAL_MODEL = "./model/20190121-210229_mini/"  # The original ships it, and restores it by default.
PROTOSS = (20, 10)  # Base inputs and actions.
_SET_BY_DEBUG_MODE = {"parallel", "thread_num", "num_for_update", "train_iters", "max_iters"}
_GAME_STEPS = 50  # Of a typical game.
_SAMPLE_BYTES = 400  # An observation and what goes with it, on a worker and on the chief.
_MINIMAP_BYTES = 25_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class AgentConfig(TrainingConfig):
    """What the thought game and the real game share: the network, the learner and the shape of an iteration."""

    num_for_update: int = flag(500, "Games in an iteration, over the whole cluster.", minimum=1)
    parallel: int = flag(
        10,
        "Shares of an iteration's games, each updated on by itself. If given, also the local workers.",
        minimum=1,
        maximum=1024,
    )
    thread_num: int = flag(
        5,
        "StarCraft II games that a worker plays at once. The thought game and the stand-in batch them all.",
        minimum=1,
        maximum=MAX_ENVIRONMENTS,
    )
    port_num: int | None = flag(
        None, "A local cluster's first port; by default free ports.", minimum=1, maximum=65535, per_task=True
    )
    debug_mode: bool = flag(False, "One worker plays one game in one iteration, and prints every decision.", kept=False)
    show_details: bool = flag(False, "Print every decision of every game.", kept=False)

    restore_model: bool = flag(
        True,
        "Start from --restore_model_path, if there is one. Given to thought_game with no path, it means the original's "
        "./model/20190121-210229_mini/.",
    )
    restore_model_path: str = flag(
        "",
        "A checkpoint, or a folder whose `mini` is meant. A run's own checkpoint wins over it.",
        per_task=True,
        kept=True,
    )
    restore_from: str = flag("mini", "Which trainer wrote that checkpoint.", choices=("mini", "source"))
    restore_to: str = flag("mini", "Which trainer it is for.", choices=("mini", "source"))

    network: str = flag(
        "main",
        "The generation of the network. add_bn has batch norm in more layers of the separate network, and 2019 also "
        "saves the action layer under its old name.",
        choices=("main", "add_bn", "2019"),
        sticky=True,
    )
    use_bn: bool = flag(False, "Batch norm in the dense layers.", sticky=True)
    use_sep_net: bool = flag(False, "A separate value tower in place of the shared trunk.", sticky=True)
    freeze_head: bool = flag(False, "Do not train the first two dense layers.")
    initial_type: str = flag(
        "original", "How fresh weights are drawn.", choices=("original", "normal", "xavier", "he", "zeros")
    )
    output_scale: float = flag(1.0, "Multiplies the fresh action layer; a small one starts near uniform.", minimum=0)
    scale_inputs: bool = flag(
        False, "Train on inputs scaled to about 1. Checkpoints take raw observations either way.", sticky=True
    )

    corrected: bool = flag(True, "Repair the defects in the original's learning maths.")
    learning_rate: float = flag(1e-4, "Adam's step size.", above=0)
    adam_epsilon: float = flag(1e-5, "Adam's epsilon.", above=0)
    gamma: float = flag(0.9995, "Discount.", minimum=0, maximum=1)
    gae_lambda: float = flag(0.9995, "Lambda of generalised advantage estimation.", minimum=0, maximum=1)
    value_target: str = flag(
        "return",
        "What the critic learns: the discounted return, or the reward plus the next state's discounted value.",
        choices=("return", "one_step"),
    )
    clip_range: float = flag(0.2, "How far the probability ratio may leave 1.", above=0)
    value_weight: float = flag(0.5, "Weight of the value loss.", minimum=0)
    entropy_weight: float = flag(0.001, "Weight of the entropy bonus.", minimum=0)
    batch_size: int = flag(256, "Samples in a minibatch.", minimum=1)
    epochs: int = flag(10, "Passes over each share.", minimum=1)
    exchange_period: int = flag(
        0,
        "With 0, the shares' minibatches take turns on one worker. Otherwise the shares update at once, and exchange "
        "with the ps every so many minibatches; 1 is the original protocol.",
        minimum=0,
    )
    gradient_histograms: bool = flag(False, "Every tenth iteration, write a histogram of each variable's gradient.")

    # Flags of the real game only.
    ob_space_add: int = 0
    act_space_add: int = 0
    add_image: bool = False
    weighted_sum_type: str = "AddWeight"
    # A checkpoint of another race has others.
    base_inputs: int = PROTOSS[0]
    base_actions: int = PROTOSS[1]
    # Whether this launch starts a local worker for each of `parallel`, however few cores there are.
    worker_per_share: bool = False

    def require_protoss(self, what: str) -> None:
        """Raises `UserError` unless the network has the base inputs and actions that `what` is made for."""
        if (self.base_inputs, self.base_actions) != PROTOSS:
            raise UserError(
                f"the checkpoint has {self.base_inputs} inputs and {self.base_actions} actions, and {what} is for the "
                f"Protoss agent's {PROTOSS[0]} and {PROTOSS[1]}. It predicts and exports, and source_game and evaluate "
                "play it in an --env_name of your own."
            )

    def check_combination(self) -> None:
        super().check_combination()
        if self.scale_inputs:
            self.require_protoss("--scale_inputs")

    def implied(self, sources: Sources[Self]) -> Self:
        return sources.fill(self, when="parallel", worker_per_share=True)

    @classmethod
    def outdated(cls, stored: Mapping[str, Any], changed: Mapping[str, Any]) -> set[str]:
        names = super().outdated(stored, changed) | {"worker_per_share"}
        was_debugging = stored.get("debug_mode") or not stored.get("on_server", True)
        return names | _SET_BY_DEBUG_MODE if was_debugging else names

    def default_workers(self) -> int:
        if self.debug_mode:
            return 1
        return self.parallel if self.worker_per_share else min(super().default_workers(), self.parallel)

    def memory_needs(self) -> dict[str, int]:
        samples = self.num_for_update * _GAME_STEPS
        sample = _SAMPLE_BYTES + 4 * self.ob_space_add + (_MINIMAP_BYTES if self.add_image else 0)
        return {
            "the games of --num_for_update": samples * sample,
            "a minibatch of --batch_size": 64 * self.batch_size * _SAMPLE_BYTES,
            "the order of the samples for --epochs": 8 * samples * self.epochs // self.parallel,
        }

    def local_shape(self) -> LocalShape:
        return super().local_shape()._replace(first_port=self.port_num)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThoughtGameConfig(AgentConfig):
    """`tfdist thought_game`."""

    train_iters: int = flag(30, "Iterations in all, counting those before a resume.", minimum=0)
    initial_diff: int = flag(1, "The enemy's first level.", minimum=1, maximum=1_000_000)
    win_rate_threshold: float = flag(0.95, "An iteration that wins more than this raises the level.", minimum=0)
    max_distance: int = flag(5, "Cells on the line between the bases.", minimum=2, maximum=1_000_000, sticky=True)
    max_agent_steps: int = flag(
        100, "A game is drawn after one action fewer than this.", minimum=2, maximum=1_000_000, sticky=True
    )
    seed: int = flag(1234, "Seeds the weights and all sampling.", minimum=0, maximum=2**32 - 1)

    def implied(self, sources: Sources[Self]) -> Self:
        config = super().implied(sources)
        if not config.restore_model:
            return config
        return sources.fill(config, when="restore_model", restore_model_path=ORIGINAL_MODEL)

    def default_places(self, command: str) -> Places:
        return Places(f"model/{STAMP}_mini", f"logs/{STAMP}_mini")
