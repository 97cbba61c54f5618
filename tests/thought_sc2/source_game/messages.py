"""StarCraft II's own messages, for a small base on Simple64. They need protobuf's pure-Python implementation."""

import numpy as np
from s2clientprotocol import raw_pb2, sc2api_pb2

NEXUS, PYLON, ASSIMILATOR, GATEWAY, CORE, ZEALOT, STALKER, PROBE = 59, 60, 61, 62, 72, 73, 74, 84
GEYSER, MINERALS = 342, 483
MAP_SIZE = {"x": 88, "y": 96}
HOME = (29.25, 59.25)  # Minimap pixel (19, 24).
# Smart, move, attack, gather, and the four buildings.
AIMED_ABILITIES = (1, 16, 23, 298, 881, 882, 883, 894)
QUICK_ABILITIES = (1006, 916, 917)  # Probe, Zealot, Stalker.


def unit(kind, right=0, up=0, **fields):
    """A finished unit of the agent's, placed from the middle of the home screen. Three world units are eight pixels."""
    usual = {"alliance": raw_pb2.Self, "display_type": raw_pb2.Visible, "is_on_screen": True, "build_progress": 1}
    return raw_pb2.Unit(unit_type=kind, pos={"x": HOME[0] + right, "y": HOME[1] + up}, **usual | fields)


def base(harvesters=16):
    """The Nexus at pixel (32, 32), minerals at (8, 32), and geysers at (48, 8) and (16, 8)."""
    return [
        unit(NEXUS, assigned_harvesters=harvesters, ideal_harvesters=16),
        unit(MINERALS, -9, alliance=raw_pb2.Neutral),
        unit(GEYSER, 6, 9, alliance=raw_pb2.Neutral),
        unit(GEYSER, -6, 9, alliance=raw_pb2.Neutral),
    ]


def layer(values, bits=8):
    values = np.broadcast_to(values, (64, 64)).astype(np.int32 if bits == 32 else np.uint8)
    data = np.packbits(values) if bits == 1 else values
    return {"bits_per_pixel": bits, "size": {"x": 64, "y": 64}, "data": data.tobytes()}


def observation(units=None, camera=HOME, abilities=None, screen=(), minimap=(), spent=(0, 0), **player):
    """By default everything is available, and the only Probe on the screen shows at pixel (60, 2)."""
    unit_type = np.zeros((64, 64))
    unit_type[2, 60] = PROBE
    screen = {"unit_type": unit_type, "height_map": 200, "visibility_map": 2, "power": 1, **dict(screen)}
    minimap = {"height_map": 255, "visibility_map": 2, "player_relative": 0, **dict(minimap)}
    bits = {"unit_type": 32, "power": 1}
    abilities = AIMED_ABILITIES + QUICK_ABILITIES if abilities is None else abilities
    return sc2api_pb2.Observation(
        player_common={"player_id": 1, "army_count": 1, **player},
        score={"score_details": {"spent_minerals": spent[0], "spent_vespene": spent[1]}},
        abilities=[{"ability_id": id, "requires_point": id not in QUICK_ABILITIES} for id in abilities],
        raw_data={"player": {"camera": {"x": camera[0], "y": camera[1]}}, "units": base() if units is None else units},
        feature_layer_data={
            "renders": {name: layer(values, bits.get(name, 8)) for name, values in screen.items()},
            "minimap_renders": {name: layer(values) for name, values in minimap.items()},
        },
    )


def game_info():
    return sc2api_pb2.ResponseGameInfo(start_raw={"map_size": MAP_SIZE})
