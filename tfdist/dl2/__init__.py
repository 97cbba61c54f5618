"""DL2 (Peng et al., arXiv 1909.06040): a policy network that schedules deep-learning jobs, one task per decision."""
