"""The batched environments that a collector steps.

`base` has the interface and the plain list. `threads` is for simulators that wait, `processes` for those that need a
process each, and `lockstep` for a `VectorEnv` or a game with several agents. `choice` picks one for a worker.
"""
