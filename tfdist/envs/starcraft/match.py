"""A game against the built-in bot, and the fifteen macros, each of which is a few of pysc2's primitive actions."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from pysc2.env import sc2_env
from pysc2.lib import features
from pysc2.lib.actions import FUNCTIONS
from pysc2.lib.buffs import Buffs
from pysc2.lib.units import Neutral, Protoss
from s2clientprotocol import sc2api_pb2

from tfdist.envs.starcraft.settings import CAMERA_WIDTH, MAPS, RACES, RESOLUTION, Pixel, StarCraftSettings
from tfdist.envs.starcraft.spaces import Observation, action_space, observation_space
from tfdist.envs.starcraft.view import GameView, Message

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
    seconds. As in the original, a decision that falls due during a macro is skipped. A primitive that is
    unavailable or lacks its target is left out, and its macro carries on.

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
        self._landmarks = MAPS[settings.map]
        self._selected: Selection | None = None  # The original does not clear this between episodes either.
        self._features = features.Features(
            features.AgentInterfaceFormat(
                feature_dimensions=features.Dimensions(RESOLUTION, RESOLUTION), hide_specific_actions=False
            )
        )
        expansion, main = self._landmarks.enemy_expansion, self._landmarks.enemy_main
        self._macros: list[Callable[[], None]] = [
            partial(self._send, FUNCTIONS.no_op),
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

    def reset(self, seed: int) -> Observation:
        """Starts a game and plays up to its first decision."""
        self.rng = np.random.default_rng(seed)
        self._primitives = 0
        self._take(self._game.reset())
        self._look_home()
        self._geysers = self.view.geysers()  # Now, while nothing is built on them.
        return self._wait()

    def step(self, action: int) -> tuple[Observation, float, bool, bool]:
        """The next observation, the reward, whether the game is decided, and whether its time has run out."""
        self._macros[action]()
        self._due = False
        observation = self._wait()
        decided = bool(self._latest.observation.player_result)
        return observation, float(self._latest.reward), decided, self._latest.last() and not decided

    def _is_available(self, function: Function) -> bool:
        """Whether the game would take the primitive now."""
        return not self._latest.last() and function.id in self._features.available_actions(self.view.observation)

    def _send(self, function: Function, *arguments: Any) -> None:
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
        self._look_home()
        while not self._due and not self._latest.last():
            self._look_home()
        return self.view.inputs(self._level)

    def _look_home(self) -> None:
        self._send(FUNCTIONS.move_camera, self._landmarks.home)

    @property
    def _at_home(self) -> bool:
        return self.view.camera() == self._landmarks.home

    def _select(self, selection: Selection, function: Function, *arguments: Any) -> None:
        if None not in arguments and self._is_available(function):
            self._send(function, *arguments)
            self._selected = selection

    def _command(self, needs: Selection, function: Function, *arguments: Any) -> None:
        if self._selected == needs and None not in arguments and self._is_available(function):
            self._send(function, *arguments)

    def _click(self, selection: Selection, pixel: Pixel | None) -> None:
        self._select(selection, FUNCTIONS.select_point, "select", pixel)

    def _build_on_free_ground(self, function: Function, margin: int, powered: bool) -> None:
        self._build(function, self.view.building_site(margin, powered, self.rng))

    def _build_assimilator(self) -> None:
        taken = [(unit.pos.x, unit.pos.y) for unit in self.view.units(Protoss.Assimilator)]
        if free := [geyser for geyser in self._geysers if (geyser.pos.x, geyser.pos.y) not in taken]:
            self._build(FUNCTIONS.Build_Assimilator_screen, self.view.pixel(free[0]))

    def _build(self, function: Function, site: Pixel | None) -> None:
        if self._is_available(FUNCTIONS.select_idle_worker):
            self._select("probe", FUNCTIONS.select_idle_worker, "select")
        else:
            self._click("probe", self.view.any_probe(self.rng))
        self._command("probe", function, "now", site)
        self._command("probe", FUNCTIONS.Smart_screen, "queued", self.view.pixel(self._next_job()))

    def _next_job(self) -> Message | None:
        """Where the selected Probe goes once it has built: home with its load, or to a place that lacks workers."""
        view = self.view
        nexus = view.first_on_screen(Protoss.Nexus)
        probe = next((unit for unit in view.own(Protoss.Probe) if unit.is_selected), None)
        if probe is not None and probe.buff_ids:
            return nexus
        if nexus is not None and _is_short(nexus):
            return view.first_on_screen(Neutral.MineralField750)
        return next(filter(_is_short, view.gases()), nexus)

    def _train_probe(self) -> None:
        if not self._at_home:
            return
        self._fill_gas()
        if any(gas.assigned_harvesters > gas.ideal_harvesters for gas in self.view.gases()):
            minerals = self.view.first_on_screen(Neutral.MineralField750)
            self._reassign(Buffs.CarryHarvestableVespeneGeyserGasProtoss, minerals)
        else:
            self._click("nexus", self.view.pixel(self.view.first_on_screen(Protoss.Nexus)))
            self._command("nexus", FUNCTIONS.Train_Probe_quick, "now")

    def _fill_gas(self) -> None:
        if self._at_home and (short := list(filter(_is_short, self.view.gases()))):
            self._reassign(Buffs.CarryMineralFieldMinerals, short[0])

    def _reassign(self, load: int, workplace: Message | None) -> None:
        target = self.view.pixel(workplace)
        self._click("probe", self.view.carrier(load, self.rng))
        self._command("probe", FUNCTIONS.Harvest_Gather_screen, "now", target)

    def _train_fighter(self, function: Function) -> None:
        gateways = [unit for unit in self.view.own(Protoss.Gateway) if unit.build_progress == 1]
        if self._at_home and gateways:
            pixel = self.view.pixel(min(gateways, key=lambda unit: len(unit.orders)))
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
        specific = self._is_available(FUNCTIONS.Move_Move_minimap)
        function = FUNCTIONS.Move_Move_minimap if specific else FUNCTIONS.Move_minimap
        self._command("army", function, when, self._landmarks.retreat)


def _is_short(workplace: Message) -> bool:
    return workplace.assigned_harvesters < workplace.ideal_harvesters
