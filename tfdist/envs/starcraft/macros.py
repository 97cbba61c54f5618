"""The fifteen macros, each a few of pysc2's primitive actions."""

import functools
from collections.abc import Callable
from typing import Any, Literal, Protocol

import numpy as np
from pysc2.lib.actions import FUNCTIONS

from tfdist.envs.starcraft.settings import Landmarks, Pixel
from tfdist.envs.starcraft.view import CARRYING_GAS, CARRYING_MINERALS, GameView, Kind, Message

Function = Any  # One of `FUNCTIONS`.
Selection = Literal["probe", "nexus", "gateway", "army"]
_ARMY_GROUP, _GATEWAY_GROUP = 3, 9


class Controls(Protocol):
    """What the macros need of a game. `view` is always the newest observation."""

    view: GameView
    rng: np.random.Generator

    def is_available(self, function: Function) -> bool: ...

    def send(self, function: Function, *arguments: Any) -> None: ...


class Macros:
    """Runs macros. A primitive that is unavailable or lacks its target is left out, and the macro carries on."""

    def __init__(self, game: Controls, landmarks: Landmarks) -> None:
        self._game = game
        self._landmarks = landmarks
        self._selected: Selection | None = None  # The original does not clear this between episodes either.
        self._geysers: list[Message] = []
        expansion, main, partial = landmarks.enemy_expansion, landmarks.enemy_main, functools.partial
        self._macros: list[Callable[[], None]] = [
            partial(game.send, FUNCTIONS.no_op),
            partial(self._build_on_free_ground, FUNCTIONS.Build_Pylon_screen, margin=2, powered=False),
            partial(self._build_on_free_ground, FUNCTIONS.Build_Gateway_screen, margin=5, powered=True),
            self._build_assimilator,
            partial(self._build_on_free_ground, FUNCTIONS.Build_CyberneticsCore_screen, margin=3, powered=True),
            self._train_probe,
            partial(self._train_fighter, FUNCTIONS.Train_Zealot_quick),
            partial(self._train_fighter, FUNCTIONS.Train_Stalker_quick),
            partial(self._attack, ("now", expansion), ("queued", main)),
            partial(self._retreat, "now"),
            partial(self._attack, ("queued", expansion), ("queued", main)),
            partial(self._retreat, "queued"),
            self._fill_gas,
            partial(self._attack, ("now", main)),
            partial(self._attack, ("now", expansion)),
        ]

    def run(self, action: int) -> None:
        """Sends the primitives of one macro."""
        self._macros[action]()

    def look_home(self) -> None:
        """Moves the camera to the agent's base."""
        self._game.send(FUNCTIONS.move_camera, self._landmarks.home)

    def note_geysers(self) -> None:
        """Remembers the base's geysers, while nothing is built on them."""
        self._geysers = self._view.geysers()

    @property
    def _view(self) -> GameView:
        return self._game.view

    @property
    def _at_home(self) -> bool:
        return self._view.camera() == self._landmarks.home

    def _select(self, selection: Selection, function: Function, *arguments: Any) -> None:
        if None not in arguments and self._game.is_available(function):
            self._game.send(function, *arguments)
            self._selected = selection

    def _command(self, needs: Selection, function: Function, *arguments: Any) -> None:
        if self._selected == needs and None not in arguments and self._game.is_available(function):
            self._game.send(function, *arguments)

    def _click(self, selection: Selection, pixel: Pixel | None) -> None:
        self._select(selection, FUNCTIONS.select_point, "select", pixel)

    def _build_on_free_ground(self, function: Function, margin: int, powered: bool) -> None:
        self._build(function, self._view.building_site(margin, powered, self._game.rng))

    def _build_assimilator(self) -> None:
        taken = [(unit.pos.x, unit.pos.y) for unit in self._view.units(Kind.ASSIMILATOR)]
        if free := [geyser for geyser in self._geysers if (geyser.pos.x, geyser.pos.y) not in taken]:
            self._build(FUNCTIONS.Build_Assimilator_screen, self._view.pixel(free[0]))

    def _build(self, function: Function, site: Pixel | None) -> None:
        if self._game.is_available(FUNCTIONS.select_idle_worker):
            self._select("probe", FUNCTIONS.select_idle_worker, "select")
        else:
            self._click("probe", self._view.any_probe(self._game.rng))
        self._command("probe", function, "now", site)
        self._command("probe", FUNCTIONS.Smart_screen, "queued", self._view.pixel(self._next_job()))

    def _next_job(self) -> Message | None:
        """Where the selected Probe goes once it has built: home with its load, or to a place that lacks workers."""
        view = self._view
        nexus = view.first_on_screen(Kind.NEXUS)
        probe = next((unit for unit in view.own(Kind.PROBE) if unit.is_selected), None)
        if probe is not None and probe.buff_ids:
            return nexus
        if nexus is not None and _is_short(nexus):
            return view.first_on_screen(Kind.MINERAL_FIELD)
        return next(filter(_is_short, view.gases()), nexus)

    def _train_probe(self) -> None:
        if not self._at_home:
            return
        self._fill_gas()
        if any(gas.assigned_harvesters > gas.ideal_harvesters for gas in self._view.gases()):
            self._reassign(CARRYING_GAS, self._view.first_on_screen(Kind.MINERAL_FIELD))
        else:
            self._click("nexus", self._view.pixel(self._view.first_on_screen(Kind.NEXUS)))
            self._command("nexus", FUNCTIONS.Train_Probe_quick, "now")

    def _fill_gas(self) -> None:
        if self._at_home and (short := list(filter(_is_short, self._view.gases()))):
            self._reassign(CARRYING_MINERALS, short[0])

    def _reassign(self, load: int, workplace: Message | None) -> None:
        target = self._view.pixel(workplace)
        self._click("probe", self._view.carrier(load, self._game.rng))
        self._command("probe", FUNCTIONS.Harvest_Gather_screen, "now", target)

    def _train_fighter(self, function: Function) -> None:
        gateways = [unit for unit in self._view.own(Kind.GATEWAY) if unit.build_progress == 1]
        if self._at_home and gateways:
            pixel = self._view.pixel(min(gateways, key=lambda unit: len(unit.orders)))
            self._select("gateway", FUNCTIONS.select_point, "select_all_type", pixel)
            self._command("gateway", FUNCTIONS.select_control_group, "set", _GATEWAY_GROUP)
            self._click("gateway", pixel)
        else:
            self._select("gateway", FUNCTIONS.select_control_group, "recall", _GATEWAY_GROUP)
        self._command("gateway", function, "now")

    def _select_army(self) -> None:
        self._select("army", FUNCTIONS.select_army, "select")
        self._command("army", FUNCTIONS.select_control_group, "set", _ARMY_GROUP)

    def _attack(self, *orders: tuple[str, Pixel]) -> None:
        self._select_army()
        for when, target in orders:
            self._command("army", FUNCTIONS.Attack_minimap, when, target)

    def _retreat(self, when: str) -> None:
        self._select_army()
        # The original's `Move_minimap` is ability 16. pysc2 has since given that name to one that old games lack.
        specific = self._game.is_available(FUNCTIONS.Move_Move_minimap)
        function = FUNCTIONS.Move_Move_minimap if specific else FUNCTIONS.Move_minimap
        self._command("army", function, when, self._landmarks.retreat)


def _is_short(workplace: Message) -> bool:
    return workplace.assigned_harvesters < workplace.ideal_harvesters
