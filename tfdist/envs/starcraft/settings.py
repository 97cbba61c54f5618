"""The flags that describe a game of StarCraft II, and the places that the macros aim at on each map."""

import dataclasses
from typing import NamedTuple

from tfdist.errors import UserError
from tfdist.settings import Settings, flag

STARCRAFT = "tfdist/StarCraft-v0"
STAND_IN = "tfdist/StarCraftStandIn-v0"
RESOLUTION = 64
CAMERA_WIDTH = 24  # In world units.

Pixel = tuple[int, int]  # x, y


class Landmarks(NamedTuple):
    """Points on the minimap. The start location is assumed, never detected."""

    home: Pixel
    enemy_expansion: Pixel
    enemy_main: Pixel
    retreat: Pixel = (41, 20)


MAPS = {
    "Simple64": Landmarks((19, 24), (13, 50), (45, 47)),
    "Simple96": Landmarks((46, 53), (32, 14), (9, 20)),
    "Flat32": Landmarks((24, 26), (43, 10), (45, 47)),
    "Flat64": Landmarks((42, 24), (12, 35), (13, 50)),
    "AbyssalReef": Landmarks((12, 17), (42, 47), (53, 50)),
}
RACES = {"R": "random", "P": "protoss", "T": "terran", "Z": "zerg"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class StarCraftSettings(Settings):
    """One player against the built-in bot."""

    map: str = flag("Simple64", "The map.", choices=tuple(MAPS), sticky=True)
    difficulty: str = flag(
        "7",
        "The bot's level, from VeryEasy (1) to CheatInsane (A or 10). The stand-in takes it too.",
        choices=(*"123456789A", "10"),
        sticky=True,
    )
    agent_race: str = flag("P", "The agent's race. The macros only suit P.", choices=tuple(RACES), sticky=True)
    bot_race: str = flag("T", "The bot's race.", choices=tuple(RACES), sticky=True)
    max_agent_steps: int = flag(
        18_000,
        "Game loops after which a game is a draw. In an environment of your own, steps.",
        minimum=2,
        maximum=1_000_000,
        sticky=True,
    )
    step_mul: int = flag(8, "Game loops that each primitive action takes.", minimum=1, sticky=True)
    screen_resolution: int = flag(RESOLUTION, "Pixels on a side of the screen. The macros need 64.")
    minimap_resolution: int = flag(RESOLUTION, "Pixels on a side of the minimap. The macros need 64.")
    game_version: str | None = flag(None, "The version of StarCraft II to launch; by default the newest installed.")
    game_seed: int = flag(
        5, "StarCraft II's own seed, on which the start location depends.", minimum=0, maximum=2**32 - 1, sticky=True
    )
    save_replay: bool = flag(False, "Write a replay after each game.")
    replay_dir: str = flag("multi-agent/", "The folder for replays. A relative one is below the game's Replays folder.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("screen_resolution", "minimap_resolution"):
            if getattr(self, name) != RESOLUTION:
                raise UserError(f"--{name}={getattr(self, name)}: the macros' pixels and the image need {RESOLUTION}")
        if self.save_replay and not self.replay_dir:
            raise UserError("--save_replay needs a --replay_dir")

    @property
    def level(self) -> int:
        """`difficulty` as a number from 1 to 10."""
        return 10 if self.difficulty == "A" else int(self.difficulty)
