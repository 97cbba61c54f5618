"""The rules, compiled by numba over an array of `STATE` records.

They keep the original's oddities, because its shipped policies were trained on them: a building site makes no progress
in the step in which the one before it finishes, a unit is paid for even if the queue is full, the supply is a step out
of date, and armies can swap cells or stick together.
"""

from typing import Any

import numpy as np

from tfdist.jit import compiled

NOTHING, PYLON, GATEWAY, ASSIMILATOR, CORE, PROBE, ZEALOT, STALKER, ATTACK, RETREAT = range(10)
NUM_ACTIONS, OBSERVATION_SIZE = 10, 20

# What each action costs and builds, indexed by the action.
_MINERALS = (0, 100, 150, 75, 150, 50, 100, 125)
_GAS = (0, 0, 0, 0, 0, 0, 0, 50)
_TIME = (0, 18, 46, 21, 36, 12, 27, 30)
_SUPPLY = (0, 0, 0, 0, 0, 1, 2, 2)
_BUILDING_HP = (0, 200, 500, 300, 550)

_PROGRESS = 9  # How much of its `_TIME` a building or a unit gains in one step.
HARDEST_LEVEL = 9  # No level above it brings more reinforcements.
_MAP_MINERALS, _MAP_GAS = 10_000, 3_000
_QUEUE = 5  # The fighters that can wait at one Gateway.
_MAX_GATEWAYS = (_MAP_MINERALS + 50) // _MINERALS[GATEWAY]
_MAX_SITES = (_MAP_MINERALS + 50) // _MINERALS[ASSIMILATOR]

# Hit points, armour, shield, attack, and damage per round: DPS x (1 + range / 15).
_ZEALOT = (100.0, 1.0, 50.0, 16.0, 18.6)
_STALKER = (80.0, 1.0, 80.0, 13.0, 9.7 * (1 + 6 / 15))
_MARINE = (45.0, 0.0, 0.0, 6.0, 9.8 * (1 + 5 / 15))

_COUNTERS = (
    *("time", "minerals", "gas", "minerals_collected", "minerals_spent", "gas_collected", "gas_spent"),
    *("mineral_workers", "gas_workers", "supply_used", "supply_cap", "probes_queued", "probe_progress", "sites"),
    *("zealots", "stalkers", "first_fighter", "order", "cell", "marines", "enemy_cell", "result", "over"),
)
STATE = np.dtype(
    [
        ("pool", np.float64),  # The hit points of the whole base. A side loses when they fall below 0.
        ("enemy_pool", np.float64),
        *((name, np.int32) for name in _COUNTERS),
        ("buildings", np.int32, CORE + 1),
        ("site_kind", np.int8, _MAX_SITES),
        ("site_progress", np.int8, _MAX_SITES),
        ("queue", np.int8, (_MAX_GATEWAYS, _QUEUE)),
        ("queue_length", np.int8, _MAX_GATEWAYS),
        ("queue_progress", np.int32, _MAX_GATEWAYS),
    ],
    align=True,
)

Game = Any  # One `STATE` record; compiled code reads its fields as attributes.


def opening(count: int, distance: int) -> tuple[np.ndarray, np.ndarray]:
    """The states and observations of new games."""
    states = np.zeros(count, STATE)
    start = {"minerals": 50, "mineral_workers": 12, "supply_used": 12, "supply_cap": 15, "pool": 1500}
    for name, value in {**start, "marines": 5, "enemy_pool": 7000, "enemy_cell": distance - 1}.items():
        states[name] = value
    observations = np.zeros((count, OBSERVATION_SIZE), np.float32)
    observations[:, [1, 3, 5, 6, 19]] = 12, 50, 15, 12, 1  # Probes read 0 until they are first counted.
    return states, observations


@compiled
def step(
    states: np.ndarray, actions: np.ndarray, observations: np.ndarray, level: int, distance: int, max_steps: int
) -> None:
    """Advances each game that is not over, in place, and writes its next observation."""
    for i in range(len(states)):
        game = states[i]
        if game.over:
            continue
        _act(game, actions[i])
        _earn(game)
        _produce(game)
        game.supply_used = game.mineral_workers + game.gas_workers + 2 * (game.zealots + game.stalkers)
        _build(game)
        if game.zealots + game.stalkers == 0:
            game.cell, game.order = 0, NOTHING
        _observe(game, observations[i])
        game.marines += _reinforcements(game.time, level)
        if game.cell == game.enemy_cell:
            _fight(game, distance)
        else:
            _move(game, distance)
        game.result = 1 if game.enemy_pool < 0 else -1 if game.pool < 0 else 0
        game.over = game.result != 0 or game.time >= max_steps - 2
        game.time += 1


@compiled
def _act(game: Game, action: int) -> None:
    if action >= ATTACK:
        if game.zealots + game.stalkers > 0:
            game.order = action
        return
    if action == NOTHING or not _can_make(game, action):
        return
    game.minerals -= _MINERALS[action]
    game.minerals_spent += _MINERALS[action]
    game.gas -= _GAS[action]
    game.gas_spent += _GAS[action]
    if action <= CORE:
        game.site_kind[game.sites], game.site_progress[game.sites] = action, 0
        game.sites += 1
    elif action == PROBE:
        game.probes_queued += 1
    else:
        shortest = np.argmin(game.queue_length[: game.buildings[GATEWAY]])
        if game.queue_length[shortest] < _QUEUE:
            game.queue[shortest, game.queue_length[shortest]] = action
            game.queue_length[shortest] += 1


@compiled
def _can_make(game: Game, action: int) -> bool:
    if game.minerals < _MINERALS[action] or game.gas < _GAS[action]:
        return False
    if action >= PROBE and game.supply_used + _SUPPLY[action] > game.supply_cap:
        return False
    built = game.buildings
    if action in (GATEWAY, ASSIMILATOR, CORE) and built[PYLON] == 0:
        return False
    if action in (CORE, ZEALOT, STALKER) and built[GATEWAY] == 0:
        return False
    return not (action == ASSIMILATOR and built[ASSIMILATOR] >= 2) and not (action == STALKER and built[CORE] == 0)


@compiled
def _earn(game: Game) -> None:
    minerals = 3 * min(game.mineral_workers, 20)
    if game.minerals_collected + minerals < _MAP_MINERALS:
        game.minerals += minerals
        game.minerals_collected += minerals
    gas = 2 * min(game.gas_workers, 3 * game.buildings[ASSIMILATOR])
    if game.gas_collected + gas < _MAP_GAS:
        game.gas += gas
        game.gas_collected += gas


@compiled
def _produce(game: Game) -> None:
    if game.probes_queued:
        game.probe_progress += _PROGRESS
        if game.probe_progress >= _TIME[PROBE] and game.supply_used < game.supply_cap:
            game.probes_queued -= 1
            game.probe_progress = 0
            game.supply_used += 1
            if game.mineral_workers >= 16 and game.gas_workers < 3 * game.buildings[ASSIMILATOR]:
                game.gas_workers += 1
            else:
                game.mineral_workers += 1
    for gateway in range(game.buildings[GATEWAY]):
        if game.queue_length[gateway] == 0:
            continue
        fighter = game.queue[gateway, 0]
        game.queue_progress[gateway] += _PROGRESS
        if game.queue_progress[gateway] >= _TIME[fighter] and game.supply_used + _SUPPLY[fighter] <= game.supply_cap:
            game.zealots += fighter == ZEALOT
            game.stalkers += fighter == STALKER
            if game.first_fighter == NOTHING:
                game.first_fighter = fighter
            game.queue_progress[gateway] = 0
            game.queue_length[gateway] -= 1
            for place in range(_QUEUE - 1):
                game.queue[gateway, place] = game.queue[gateway, place + 1]


@compiled
def _build(game: Game) -> None:
    unfinished, passed_over = 0, False
    for site in range(game.sites):
        kind = game.site_kind[site]
        progress = game.site_progress[site] + (0 if passed_over else _PROGRESS)
        passed_over = progress >= _TIME[kind]
        if passed_over:
            game.buildings[kind] += 1
            game.pool += _BUILDING_HP[kind]
        else:
            game.site_kind[unfinished], game.site_progress[unfinished] = kind, progress
            unfinished += 1
    game.sites = unfinished
    game.supply_cap = 15 + 8 * game.buildings[PYLON]


@compiled
def _observe(game: Game, out: np.ndarray) -> None:
    built = game.buildings
    out[1], out[2], out[3], out[4] = game.mineral_workers, game.gas_workers, game.minerals, game.gas
    out[5], out[6], out[7] = game.supply_cap, game.supply_used, game.zealots + game.stalkers
    out[8], out[9], out[10], out[11] = built[GATEWAY], built[PYLON], built[ASSIMILATOR], built[CORE]
    out[12], out[13], out[14] = game.zealots, game.stalkers, game.mineral_workers + game.gas_workers
    out[15], out[16] = game.minerals_collected, game.minerals_spent
    out[17], out[18] = game.gas_collected, game.gas_spent


@compiled
def _reinforcements(time: int, level: int) -> int:
    if time % 5 != 1:
        return 0
    early = (level >= 3 and time >= 15) + (level >= HARDEST_LEVEL and time >= 15)
    return 1 + early + (level >= 5 and time >= 25) + 2 * (level >= 7 and time >= 35)


@compiled
def _move(game: Game, distance: int) -> None:
    if game.order != NOTHING:
        game.cell = min(max(game.cell + (1 if game.order == ATTACK else -1), 0), distance - 1)
    if game.marines > 0:
        game.enemy_cell = min(max(game.enemy_cell + (-1 if game.marines > 50 else 1), 0), distance - 1)


@compiled
def _fight(game: Game, distance: int) -> None:
    """One round of combat.

    An army is worth its hit points, raised by armour, plus its shields. The other army's damage is taken from that, and
    the rest is divided by a unit's plain hit points to give the survivors. Damage beyond an army hits its base.
    """
    zealots, stalkers, marines = game.zealots, game.stalkers, game.marines
    attack = (zealots * _ZEALOT[3] + stalkers * _STALKER[3]) / max(zealots + stalkers, 1)
    enemy_attack = _MARINE[3] if marines else 0.0
    left = zealots * _worth(_ZEALOT, enemy_attack) + stalkers * _worth(_STALKER, enemy_attack) - marines * _MARINE[4]
    enemy_left = marines * _worth(_MARINE, attack) - (zealots * _ZEALOT[4] + stalkers * _STALKER[4])
    if left < 0 and game.cell == 0:
        game.pool += left
    if enemy_left < 0 and game.cell == distance - 1:
        game.enemy_pool += enemy_left
    game.marines = _survivors(enemy_left, marines, _MARINE[0])
    if game.first_fighter == ZEALOT:
        game.zealots = _survivors(left, zealots, _ZEALOT[0])
        game.stalkers = _survivors(left - zealots * _ZEALOT[0], stalkers, _STALKER[0])
    else:
        game.stalkers = _survivors(left, stalkers, _STALKER[0])
        game.zealots = _survivors(left - stalkers * _STALKER[0], zealots, _ZEALOT[0])


@compiled
def _worth(unit: tuple[float, ...], attack: float) -> float:
    return (unit[0] * attack / max(attack - unit[1], 1.0) if attack > 0 else unit[0]) + unit[2]


@compiled
def _survivors(worth: float, count: int, hit_points: float) -> int:
    return min(count, int(max(worth, 0.0) / hit_points))
