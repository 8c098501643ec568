"""Finds, checks and reads checkpoints and weight shards."""
