"""Importing this registers tfdist's environments with Gymnasium. Each is loaded only when it is made."""

import gymnasium

gymnasium.register("tfdist/ThoughtGame-v0", "tfdist.envs.thought_game.games:ThoughtGameEnv")
gymnasium.register("tfdist/StarCraft-v0", "tfdist.envs.starcraft.env:StarCraftEnv")
gymnasium.register("tfdist/StarCraftStandIn-v0", "tfdist.envs.thought_game.games:StandInEnv")
gymnasium.register("tfdist/Maze-v0", "tfdist.envs.games.maze:MazeEnv")
gymnasium.register("tfdist/ClusterScheduling-v0", "tfdist.dl2.simulator.env:ClusterSchedulingEnv")
gymnasium.register("tfdist/GpuCluster-v0", "tfdist.scheduler.simulator.env:GpuClusterEnv")
