"""DL2 (Peng et al., arXiv 1909.06040): a policy network that schedules deep-learning jobs, one task per decision.

`simulator` is the cluster, and `decisions` lets a policy or a teacher schedule it. `agents` turn that into minibatches,
`losses` say what is minimised on them, and `worker` and `trainer` run the training. `bidding` has the tuned
learner's agent and loss, which replace the original's.
"""
