"""Training on several ranks: joining them, exchanging gradients and sharding weights."""
