# Language modelling: cross-entropy in nats a token, and perplexity.
_target_: harness.tasks.NextToken
target_key: labels  # for dict batches
