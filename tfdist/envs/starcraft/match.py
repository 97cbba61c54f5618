"""A game against the built-in bot, and the fifteen macros, each of which is a few of pysc2's primitive actions."""

import functools
import os
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from pysc2.env import sc2_env
from pysc2.lib import features
from pysc2.lib.actions import FUNCTIONS
from s2clientprotocol import sc2api_pb2

from tfdist.envs.starcraft.settings import CAMERA_WIDTH, MAPS, RACES, RESOLUTION, Landmarks, Pixel, StarCraftSettings
from tfdist.envs.starcraft.spaces import Observation, action_space, observation_space
from tfdist.envs.starcraft.view import CARRYING_GAS, CARRYING_MINERALS, GameView, Kind, Message

_LOOPS_BETWEEN_DECISIONS = 44.8  # Two seconds.
Function = Any  # One of `FUNCTIONS`.
Selection = Literal["probe", "nexus", "gateway", "army"]
_ARMY_GROUP, _GATEWAY_GROUP = 3, 9


def launch(settings: StarCraftSettings) -> sc2_env.SC2Env:
    """Starts StarCraft II. Given `InterfaceOptions`, pysc2 hands over the game's messages without unpacking them."""
    square = {"x": RESOLUTION, "y": RESOLUTION}
    layers = {"width": CAMERA_WIDTH, "resolution": square, "minimap_resolution": square}
    return sc2_env.SC2Env(
        map_name=settings.map,
        players=[
            sc2_env.Agent(sc2_env.Race[RACES[settings.agent_race]]),
            sc2_env.Bot(sc2_env.Race[RACES[settings.bot_race]], sc2_env.Difficulty(settings.level)),
        ],
        agent_interface_format=sc2api_pb2.InterfaceOptions(raw=True, score=True, feature_layer=layers),
        step_mul=settings.step_mul,
        game_steps_per_episode=settings.max_agent_steps,
        score_index=-1,
        random_seed=settings.game_seed,
        version=settings.game_version,
        save_replay_episodes=int(settings.save_replay),
        replay_dir=os.path.expanduser(settings.replay_dir),  # noqa: PTH111 (pysc2 takes text)
        replay_prefix=f"{settings.map}_{os.getpid()}",  # pysc2 only adds the time, which two games may share.
    )


class Match:
    """Runs a macro, and then keeps moving the camera to the agent's base until the next decision is due.

    A decision is due after primitive actions 1, 1 + W, 1 + 2 W, ... of an episode, where W of them take about two
    seconds. As in the original, a decision that falls due during a macro is skipped.

    Attributes:
        view: The newest observation.
        rng: Picks building sites and Probes.
    """

    def __init__(self, game: sc2_env.SC2Env, settings: StarCraftSettings) -> None:
        self.observation_space, self.action_space = observation_space(), action_space()
        self.rng = np.random.default_rng()
        self._game = game
        self._level = settings.level
        self._period = max(int(_LOOPS_BETWEEN_DECISIONS / settings.step_mul), 1)
        self._macros = Macros(self, MAPS[settings.map])
        self._features = features.Features(
            features.AgentInterfaceFormat(
                feature_dimensions=features.Dimensions(RESOLUTION, RESOLUTION), hide_specific_actions=False
            )
        )

    def reset(self, seed: int) -> Observation:
        """Starts a game and plays up to its first decision."""
        self.rng = np.random.default_rng(seed)
        self._primitives = 0
        self._take(self._game.reset())
        self._macros.look_home()
        self._macros.note_geysers()
        return self._wait()

    def step(self, action: int) -> tuple[Observation, float, bool, bool]:
        """The next observation, the reward, whether the game is decided, and whether its time has run out."""
        self._macros.run(action)
        self._due = False
        observation = self._wait()
        decided = bool(self._latest.observation.player_result)
        return observation, float(self._latest.reward), decided, self._latest.last() and not decided

    def is_available(self, function: Function) -> bool:
        """Whether the game would take the primitive now."""
        return not self._latest.last() and function.id in self._features.available_actions(self.view.observation)

    def send(self, function: Function, *arguments: Any) -> None:
        """Sends one primitive action, unless the game is over: pysc2 would then restart it, and lose the reward."""
        if not self._latest.last():
            action = self._features.transform_action(self.view.observation, function(*arguments), skip_available=True)
            self._take(self._game.step([action]))

    def _take(self, time_steps: tuple[Any, ...]) -> None:
        (self._latest,) = time_steps
        self.view = GameView(self._latest.observation.observation, self._game.game_info[0].start_raw.map_size)
        if self._primitives % self._period == 0:
            self._due = True
        self._primitives += 1

    def _wait(self) -> Observation:
        self._macros.look_home()
        while not self._due and not self._latest.last():
            self._macros.look_home()
        return self.view.inputs(self._level)


class Macros:
    """Runs macros. A primitive that is unavailable or lacks its target is left out, and the macro carries on."""

    def __init__(self, game: Match, landmarks: Landmarks) -> None:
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
