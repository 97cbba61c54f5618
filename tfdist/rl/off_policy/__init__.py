"""What `dqn` and `sac` share: actors that fill a replay, a learner with a target network, and the replay's files."""
