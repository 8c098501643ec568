"""Sends requests to workers, streams their tokens back, and moves them after a fault."""
