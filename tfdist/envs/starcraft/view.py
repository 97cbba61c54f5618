"""One observation of StarCraft II, read as the network and the macros need it."""

import math
from typing import Any

import cv2
import numpy as np
from pysc2.lib import features
from pysc2.lib.units import Neutral, Protoss
from s2clientprotocol import raw_pb2

from tfdist.envs.starcraft import spaces
from tfdist.envs.starcraft.settings import CAMERA_WIDTH, RESOLUTION, Pixel

Message = Any  # Of s2clientprotocol, whose classes are made at import.


class GameView:
    """Answers questions about an `Observation` message, on a map of `map_size` world units."""

    def __init__(self, observation: Message, map_size: Message) -> None:
        self.observation = observation
        self._width, self._height = map_size.x, map_size.y

    def inputs(self, difficulty: int) -> spaces.Observation:
        """What the network sees."""
        player, score = self.observation.player_common, self.observation.score.score_details
        nexuses = [unit for unit in self.units(Protoss.Nexus) if unit.build_progress == 1]
        counted = ("Gateway", "Pylon", "Assimilator", "CyberneticsCore", "Zealot", "Stalker", "Probe")
        base = [
            0,
            nexuses[0].assigned_harvesters if nexuses else 0,
            sum(gas.assigned_harvesters for gas in self.gases()),
            *(player.minerals, player.vespene, player.food_cap, player.food_used, player.army_count),
            *(len(self.units(Protoss[name])) for name in counted),
            *(score.spent_minerals + player.minerals, score.spent_minerals),
            *(score.spent_vespene + player.vespene, score.spent_vespene),
            1,
        ]
        added = [difficulty, self.observation.game_loop, player.food_army, player.food_workers]
        minimap = features.MINIMAP_FEATURES
        layers = (minimap.height_map, minimap.visibility_map, minimap.player_relative)
        return {
            "obs": _counts(base),
            "obs_add": _counts(added),
            "obs_map": spaces.minimap_image(*(layer.unpack(self.observation) for layer in layers)),
        }

    def units(self, kind: int) -> list[Message]:
        """Every unit of the type, whoever owns it and finished or not."""
        return [unit for unit in self.observation.raw_data.units if unit.unit_type == kind]

    def own(self, kind: int) -> list[Message]:
        """The agent's units of the type."""
        return [unit for unit in self.units(kind) if unit.alliance == raw_pb2.Self]

    def first_on_screen(self, kind: int) -> Message | None:
        """The first finished unit of the type that is on the screen."""
        return next((unit for unit in self.units(kind) if unit.is_on_screen and unit.build_progress == 1), None)

    def gases(self) -> list[Message]:
        """The agent's left and right Assimilator, or an empty list unless it has one or two.

        A single one is listed twice, because the original's trained weights expect its workers to be counted twice.
        """
        found = sorted(self.own(Protoss.Assimilator), key=lambda unit: unit.pos.x)
        return [found[0], found[-1]] if len(found) in (1, 2) else []

    def geysers(self) -> list[Message]:
        """The visible geysers on the screen from left to right, if there are exactly two."""
        geysers = self.units(Neutral.VespeneGeyser)
        found = [unit for unit in geysers if unit.is_on_screen and unit.display_type == raw_pb2.Visible]
        return sorted(found, key=lambda unit: unit.pos.x) if len(found) == 2 else []

    def camera(self) -> Pixel:
        """The camera's centre on the minimap."""
        centre, scale = self.observation.raw_data.player.camera, RESOLUTION / max(self._width, self._height)
        return _pixel(scale * centre.x, scale * (self._height - centre.y))

    def pixel(self, unit: Message | None) -> Pixel | None:
        """Where a unit is on the screen, or the nearest place on its edge."""
        if unit is None:
            return None
        centre, half, scale = self.observation.raw_data.player.camera, CAMERA_WIDTH / 2, RESOLUTION / CAMERA_WIDTH
        x, y = min(max(centre.x, half), self._width - half), min(max(centre.y, half), self._height - half)
        return _pixel(scale * (unit.pos.x - x + half), scale * (y + half - unit.pos.y))

    def any_probe(self, rng: np.random.Generator) -> Pixel | None:
        """A random pixel that shows a Probe."""
        return _choose(features.SCREEN_FEATURES.unit_type.unpack(self.observation) == Protoss.Probe, rng)

    def carrier(self, load: int, rng: np.random.Generator) -> Pixel | None:
        """The first Probe on the screen that carries this load, or failing that any Probe."""
        for probe in self.own(Protoss.Probe):
            if probe.is_on_screen and probe.buff_ids[:1] == [load]:
                return self.pixel(probe)
        return self.any_probe(rng)

    def building_site(self, margin: int, powered: bool, rng: np.random.Generator) -> Pixel:
        """A random pixel with only empty, high, visible ground within `margin` steps, or else the corner."""
        screen, observation = features.SCREEN_FEATURES, self.observation
        height, visibility = screen.height_map.unpack(observation), screen.visibility_map.unpack(observation)
        blocked = (
            (screen.unit_type.unpack(observation) != 0) | (height < height.max()) | (visibility < visibility.max())
        )
        if powered:
            blocked |= screen.power.unpack(observation) == 0
        steps = np.abs(np.arange(-margin, margin + 1))
        diamond = steps[:, None] + steps <= margin
        return _choose(cv2.dilate(blocked.view(np.uint8), diamond.view(np.uint8)) == 0, rng) or (0, 0)


def _counts(values: list[float]) -> np.ndarray:
    return np.minimum(np.trunc(values), spaces.LARGEST_COUNT).astype(np.float32)


def _pixel(x: float, y: float) -> Pixel:
    return min(max(math.floor(x), 0), RESOLUTION - 1), min(max(math.floor(y), 0), RESOLUTION - 1)


def _choose(allowed: np.ndarray, rng: np.random.Generator) -> Pixel | None:
    if not allowed.any():
        return None
    y, x = rng.choice(np.argwhere(allowed))
    return int(x), int(y)
