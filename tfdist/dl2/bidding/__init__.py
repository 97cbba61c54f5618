"""`--bidding`: one small network for all jobs bids for their next tasks, and learns by Q-learning."""
