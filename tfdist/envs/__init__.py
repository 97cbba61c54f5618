"""Gymnasium environments and wrappers. Nothing here imports TensorFlow."""

import gymnasium

_ENTRY_POINTS = {
    "tfdist/ThoughtGame-v0": "tfdist.envs.thought_game.env:ThoughtGameEnv",
    "tfdist/StarCraft-v0": "tfdist.envs.starcraft.env:StarCraftEnv",
    "tfdist/StarCraftStandIn-v0": "tfdist.envs.thought_game.stand_in:StandInEnv",
    "tfdist/Maze-v0": "tfdist.envs.maze:MazeEnv",
    "tfdist/ClusterScheduling-v0": "tfdist.envs.scheduling.env:ClusterSchedulingEnv",
}

for _id, _entry_point in _ENTRY_POINTS.items():
    gymnasium.register(_id, _entry_point)
