"""The real game's observations and actions, which the stand-in and a user's own environment share."""

import gymnasium
import numpy as np

ACTION_NAMES = (
    *("nothing", "Pylon", "Gateway", "Assimilator", "Core", "Probe", "Zealot", "Stalker", "attack", "retreat"),
    *("then attack", "then retreat", "fill gas", "main", "expansion"),
)
QUEUED_ATTACK, QUEUED_RETREAT, FILL_GAS, ATTACK_MAIN, ATTACK_EXPANSION = range(10, 15)
IMAGE_SHAPE = (32, 32, 10)
LARGEST_COUNT = 32_767  # The original keeps counts as int16.
_VISIBILITIES, _ALLIANCES = 4, 5

Observation = dict[str, np.ndarray]


def observation_space() -> gymnasium.spaces.Dict:
    """The thought game's 20 counts; difficulty, game loop, army supply and worker supply; and the minimap."""
    return gymnasium.spaces.Dict(
        obs=gymnasium.spaces.Box(0, LARGEST_COUNT, (20,), np.float32),
        obs_add=gymnasium.spaces.Box(0, LARGEST_COUNT, (4,), np.float32),
        obs_map=gymnasium.spaces.Box(0, 1, IMAGE_SHAPE, np.float16),
    )


def action_space() -> gymnasium.spaces.Discrete:
    """The thought game's ten actions, then the five added ones."""
    return gymnasium.spaces.Discrete(len(ACTION_NAMES))


def require_action(action: int) -> None:
    """Raises `ValueError` unless the action is in the action space."""
    if not action_space().contains(action):
        raise ValueError(f"expected an action from 0 to {len(ACTION_NAMES) - 1}, got {action!r}")


def minimap_image(height: np.ndarray, visibility: np.ndarray, player_relative: np.ndarray) -> np.ndarray:
    """`obs_map` from three [..., 64, 64] layers of the minimap.

    Heights are averaged. The other two keep their odd rows and even columns, as the original's scikit-image did.
    """
    blocks = height.reshape(*height.shape[:-2], 32, 2, 32, 2)
    channels = [
        blocks.mean(axis=(-3, -1))[..., None] / 255,
        visibility[..., 1::2, ::2, None] == np.arange(_VISIBILITIES),
        player_relative[..., 1::2, ::2, None] == np.arange(_ALLIANCES),
    ]
    return np.concatenate(channels, axis=-1, dtype=np.float16)
