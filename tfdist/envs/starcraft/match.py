"""A game against the built-in bot, from one decision to the next."""

import os
from typing import Any

import numpy as np
from pysc2.env import sc2_env
from pysc2.lib import features
from s2clientprotocol import sc2api_pb2

from tfdist.envs.starcraft.macros import Function, Macros
from tfdist.envs.starcraft.settings import CAMERA_WIDTH, MAPS, RACES, RESOLUTION, StarCraftSettings
from tfdist.envs.starcraft.spaces import Observation, action_space, observation_space
from tfdist.envs.starcraft.view import GameView

_LOOPS_BETWEEN_DECISIONS = 44.8  # Two seconds.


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
