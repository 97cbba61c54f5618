"""DL2 (Peng et al., arXiv 1909.06040): a policy network that schedules deep-learning jobs, one task per decision.

`simulator` is the cluster, and `decisions` lets a policy or a teacher schedule it. `agents` turn that into minibatches,
`losses` say what is minimised on them, and `worker` and `trainer` run the training. With `--bidding`, the tuned
learner's network, agent and loss replace the original's.
"""
