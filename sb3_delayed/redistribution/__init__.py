"""Reward redistribution: the reward model, and the labeler that keeps a buffer's labels up to date with it."""
