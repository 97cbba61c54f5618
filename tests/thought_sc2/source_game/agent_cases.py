"""The agent against pysc2's own types. pysc2 cannot share a process with TensorFlow: test_starcraft.py runs this."""

import numpy as np
import pytest

from tfdist.envs.starcraft.env import import_pysc2

import_pysc2()

from pysc2.env.environment import StepType, TimeStep  # noqa: E402
from pysc2.lib import actions, features  # noqa: E402
from s2clientprotocol import raw_pb2, sc2api_pb2  # noqa: E402

from tests.thought_sc2.source_game import messages as m  # noqa: E402
from tests.thought_sc2.source_game.messages import base, observation, unit  # noqa: E402
from tfdist.envs.starcraft.match import Match  # noqa: E402
from tfdist.envs.starcraft.settings import StarCraftSettings  # noqa: E402
from tfdist.envs.starcraft.view import GameView  # noqa: E402

DECODER = features.Features(
    features.AgentInterfaceFormat(feature_dimensions=features.Dimensions(64, 64), hide_specific_actions=False)
)
NOW, QUEUED = 0, 1
LOOK_HOME = ("move_camera", 19, 24)
CLICK_PROBE, CLICK_NEXUS = ("select_point", 0, 60, 2), ("select_point", 0, 32, 32)
TO_NEXUS = ("Smart_screen", QUEUED, 32, 32)
ARMY = [("select_army", 0), ("select_control_group", 1, 3)]
AWAY = (60.0, 30.0)


class ScriptedGame:
    """Shows `scene` whatever is done, as `SC2Env` would, and like it restarts when stepped after the end."""

    def __init__(self, scene, last_primitive=None, result=sc2api_pb2.Victory):
        self.scene, self.game_info, self.sent = scene, [m.game_info()], []
        self._last_primitive, self._result = last_primitive, result

    def reset(self):
        self.primitives = 0
        return self._advance()

    def step(self, sent):
        if self.primitives == self._last_primitive:
            return self.reset()
        call = DECODER.reverse_action(sent[0])
        self.sent.append((actions.FUNCTIONS[call.function].name, *(int(x) for part in call.arguments for x in part)))
        return self._advance()

    def _advance(self):
        self.primitives += 1
        response = sc2api_pb2.ResponseObservation(observation=self.scene)
        if self.primitives != self._last_primitive:
            return (TimeStep(StepType.MID, 0, 1, response),)
        if self._result:
            response.player_result.add(player_id=1, result=self._result)
        reward = {sc2api_pb2.Victory: 1, sc2api_pb2.Defeat: -1}.get(self._result, 0)
        return (TimeStep(StepType.LAST, reward, 0, response),)


def begin(game, **settings):
    match = Match(game, StarCraftSettings(**settings))
    match.reset(0)
    return match


def primitives(action, *, game=None, **scene):
    """What one macro sends in a scene."""
    game = game or ScriptedGame(observation(**scene))
    begin(game).step(action)
    return [sent for sent in game.sent if sent != LOOK_HOME]


def view(**scene):
    return GameView(observation(**scene), m.game_info().start_raw.map_size)


def gas(right, harvesters):
    return unit(m.ASSIMILATOR, right, 9, assigned_harvesters=harvesters, ideal_harvesters=3)


def clearing(margin):
    """Blocks all but a diamond, in whose middle, pixel (20, 40), is the only site. One pixel shows a Probe."""
    y, x = np.mgrid[:64, :64]
    unit_type = np.where(abs(x - 20) + abs(y - 40) <= margin, 0, m.NEXUS)
    unit_type[2, 60] = m.PROBE
    return {"unit_type": unit_type}


def test_inputs():
    units = [
        unit(m.NEXUS, build_progress=0.5, assigned_harvesters=1),
        *base(harvesters=14),
        gas(6, 2),
        gas(-6, 3),
        unit(m.GATEWAY, build_progress=0.1),
        unit(m.GATEWAY, alliance=raw_pb2.Enemy),
        *[unit(m.PYLON)] * 3,
        unit(m.CORE),
        *[unit(m.ZEALOT)] * 4,
        *[unit(m.STALKER)] * 5,
        *[unit(m.PROBE)] * 6,
    ]
    player = {"minerals": 70, "vespene": 8, "food_cap": 39, "food_used": 37, "army_count": 9}
    seen = view(units=units, spent=(2000.7, 250), food_army=18, food_workers=19, **player)
    seen.observation.game_loop = 4000
    inputs = seen.inputs(difficulty=7)
    assert inputs["obs"].tolist() == [0, 14, 5, 70, 8, 39, 37, 9, 2, 3, 2, 1, 4, 5, 6, 2070, 2000, 258, 250, 1]
    assert inputs["obs_add"].tolist() == [7, 4000, 18, 19]


@pytest.mark.parametrize(
    ("gases", "workers"),
    [
        ([], 0),
        ([gas(6, 3)], 6),
        ([gas(6, 3), gas(-6, 1), gas(0, 1)], 0),
        ([gas(6, 1), unit(m.ASSIMILATOR, alliance=raw_pb2.Enemy, assigned_harvesters=3)], 2),
    ],
)
def test_gas_workers_are_counted_as_trained_weights_expect(gases, workers):
    assert view(units=gases).inputs(1)["obs"][2] == workers


def test_counts_stop_at_the_largest_int16():
    assert view(minerals=40_000).inputs(1)["obs"][3] == 32_767


def test_minimap_layers_reach_their_channels():
    player = np.zeros((64, 64))
    player[11, 6] = 4
    image = view(minimap={"height_map": 51, "visibility_map": 1, "player_relative": player}).inputs(1)["obs_map"]
    assert image[5, 3].tolist() == [np.float16(0.2), 0, 1, 0, 0, 0, 0, 0, 0, 1]
    assert image[..., 9].sum() == 1


def test_screen_pixels_follow_the_clamped_camera():
    assert view().pixel(unit(m.PROBE, 3, 3)) == (40, 24)
    assert view().pixel(unit(m.PROBE, 20, 20)) == (63, 0)
    assert view(camera=(0, 96)).pixel(raw_pb2.Unit(pos={"x": 12, "y": 81})) == (32, 40)


@pytest.mark.parametrize(("action", "margin", "name"), [(1, 2, "Pylon"), (2, 5, "Gateway"), (4, 3, "CyberneticsCore")])
def test_buildings_keep_their_margin(action, margin, name):
    build = f"Build_{name}_screen"
    assert primitives(action, screen=clearing(margin)) == [CLICK_PROBE, (build, NOW, 20, 40), TO_NEXUS]
    assert primitives(action, screen=clearing(margin - 1))[1] == (build, NOW, 0, 0)
    unpowered = primitives(action, screen={**clearing(margin), "power": 0})[1]
    assert unpowered == ((build, NOW, 20, 40) if name == "Pylon" else (build, NOW, 0, 0))


@pytest.mark.parametrize("name", ["height_map", "visibility_map"])
def test_low_or_unseen_ground_blocks_a_site_and_the_edge_does_not(name):
    ground = np.ones((64, 64))
    ground[61:, 61:] = 2
    seen, rng = view(screen={name: ground}), np.random.default_rng(0)
    assert {seen.building_site(2, False, rng) for _ in range(5)} == {(63, 63)}
    assert {seen.building_site(1, False, rng) for _ in range(40)} == {(62, 62), (62, 63), (63, 62), (63, 63)}


def test_an_idle_probe_builds_first():
    assert primitives(1, idle_worker_count=1)[0] == ("select_idle_worker", 0)


def test_the_builder_goes_back_to_work_even_if_it_cannot_build():
    assert primitives(1, abilities=[1]) == [CLICK_PROBE, TO_NEXUS]


def test_nothing_is_commanded_without_a_probe():
    assert primitives(1, screen={"unit_type": 0}) == []


@pytest.mark.parametrize(
    ("units", "pixel"),
    [
        ([*base(15), unit(m.PROBE, is_selected=True, buff_ids=[271])], (32, 32)),
        ([*base(15), gas(-6, 0), unit(m.PROBE, buff_ids=[271])], (8, 32)),
        ([*base(), gas(6, 0), gas(-6, 0)], (16, 8)),
        ([*base(), gas(6, 0), gas(-6, 3)], (48, 8)),
        ([*base(), gas(6, 3), gas(-6, 3)], (32, 32)),
    ],
)
def test_the_builders_next_job(units, pixel):
    assert primitives(1, units=units)[-1] == ("Smart_screen", QUEUED, *pixel)


def test_assimilators_go_on_the_free_geysers_from_the_left():
    assert primitives(3) == [CLICK_PROBE, ("Build_Assimilator_screen", NOW, 16, 8), TO_NEXUS]
    assert primitives(3, units=[*base(), gas(-6, 3)])[1] == ("Build_Assimilator_screen", NOW, 48, 8)
    assert primitives(3, units=[*base(), gas(-6, 3), gas(6, 3)]) == []
    assert primitives(3, units=[*base(), unit(m.GEYSER)]) == []
    assert primitives(3, units=[*base(), unit(m.GEYSER, display_type=raw_pb2.Snapshot)]) != []


def test_probe():
    train = [CLICK_NEXUS, ("Train_Probe_quick", NOW)]
    carriers = [unit(m.PROBE, 3, buff_ids=[274]), unit(m.PROBE, 0, 3, buff_ids=[271])]
    fill = [("select_point", 0, 32, 24), ("Harvest_Gather_screen", NOW, 16, 8)]
    drain = [("select_point", 0, 40, 32), ("Harvest_Gather_screen", NOW, 8, 32)]
    assert primitives(5) == train
    assert primitives(5, units=[*base(), *carriers, gas(-6, 2)]) == fill + train
    assert primitives(5, units=[*base(), *carriers, gas(-6, 4)]) == drain
    assert primitives(5, camera=AWAY) == []


def test_fill_gas():
    units = [*base(), gas(-6, 3), gas(6, 1)]
    assert primitives(12, units=units) == [CLICK_PROBE, ("Harvest_Gather_screen", NOW, 48, 8)]
    assert primitives(12, units=units, camera=AWAY) == []
    assert primitives(12) == []


@pytest.mark.parametrize(("action", "name"), [(6, "Train_Zealot_quick"), (7, "Train_Stalker_quick")])
def test_fighters_come_from_the_least_busy_gateway(action, name):
    order = {"ability_id": 916}
    gateways = [
        unit(m.GATEWAY, 0, -3, build_progress=0.5),
        unit(m.GATEWAY, 3, -3, orders=[order] * 2),
        unit(m.GATEWAY, 6, -3, orders=[order]),
        unit(m.GATEWAY, 9, -3, orders=[order]),
    ]
    click_all, group, click = ("select_point", 2, 48, 40), ("select_control_group", 1, 9), ("select_point", 0, 48, 40)
    assert primitives(action, units=gateways) == [click_all, group, click, (name, NOW)]
    recalled = [("select_control_group", 0, 9), (name, NOW)]
    assert primitives(action, units=gateways, camera=AWAY) == recalled
    assert primitives(action, units=gateways[:1]) == recalled


@pytest.mark.parametrize(
    ("action", "orders"),
    [
        (8, [("Attack_minimap", NOW, 13, 50), ("Attack_minimap", QUEUED, 45, 47)]),
        (9, [("Move_Move_minimap", NOW, 41, 20)]),
        (10, [("Attack_minimap", QUEUED, 13, 50), ("Attack_minimap", QUEUED, 45, 47)]),
        (11, [("Move_Move_minimap", QUEUED, 41, 20)]),
        (13, [("Attack_minimap", NOW, 45, 47)]),
        (14, [("Attack_minimap", NOW, 13, 50)]),
    ],
)
def test_army_orders(action, orders):
    assert primitives(action) == ARMY + orders
    assert primitives(action, army_count=0) == []


def test_retreat_in_a_game_that_only_offers_the_general_move():
    assert primitives(9, abilities=[3794])[-1] == ("Move_minimap", NOW, 41, 20)


def test_nothing():
    assert primitives(0) == [("no_op",)]


def test_the_record_of_the_selection_outlives_an_episode():
    game = ScriptedGame(observation())
    match = begin(game)
    match.step(13)
    game.scene, game.sent = observation(army_count=0), []
    match.reset(0)
    match.step(13)
    assert ("Attack_minimap", NOW, 45, 47) in game.sent


@pytest.mark.parametrize(
    ("step_mul", "action", "decisions"),
    [(8, 0, [3, 6, 11, 16]), (8, 13, [3, 11, 16, 21]), (8, 8, [3, 11, 16, 21]), (4, 0, [3, 12, 23, 34])]
    + [(step_mul, 0, [3, 5, 7, 9]) for step_mul in (22, 23, 44, 45)],
)
def test_cadence(step_mul, action, decisions):
    game = ScriptedGame(observation())
    match, seen = begin(game, step_mul=step_mul), []
    for _ in decisions:
        seen.append(game.primitives)
        match.step(action)
    assert seen == decisions


@pytest.mark.parametrize("last", range(12, 17))
def test_a_win_inside_a_macro_is_paid(last):
    game = ScriptedGame(observation(), last)
    match = begin(game)
    assert match.step(8)[1:] == (0, False, False)
    assert match.step(8)[1:] == (1, True, False)
    assert game.primitives == last


@pytest.mark.parametrize(
    ("result", "ending"),
    [(sc2api_pb2.Defeat, (-1, True, False)), (sc2api_pb2.Tie, (0, True, False)), (None, (0, False, True))],
)
def test_other_endings(result, ending):
    assert begin(ScriptedGame(observation(), 5, result)).step(0)[1:] == ending
