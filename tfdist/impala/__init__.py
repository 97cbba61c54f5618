"""`tfdist impala`: actors, and one learner that corrects for their lag (Espeholt et al. 2018, arXiv 1802.01561)."""
