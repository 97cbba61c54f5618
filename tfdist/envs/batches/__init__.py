"""Simulators that step several rows at once: Gymnasium's `VectorEnv`, and PettingZoo's games with several agents.

`vector` and `agents` give both the same interface, `rows.BatchSimulator`. A `rows.BatchRow` shows one row of that as a
`gymnasium.Env`, so that the wrappers of a single environment serve it too.
`tfdist.rl.environments.lockstep` steps the rows.
"""
