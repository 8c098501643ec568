"""Finding, checking and reading checkpoints and weight shards."""
