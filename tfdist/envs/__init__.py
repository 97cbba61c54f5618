"""Everything between a simulator and a network's input. Nothing here imports TensorFlow.

`factory.make_env` builds an environment from its id, in any process. `games` has what particular simulators need,
`wrappers` what every environment gets, `preprocessing` the way to a network's input, and `user_code` the means of
finding a user's own classes and functions.
"""
