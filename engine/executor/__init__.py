"""Runs steps on a worker's ranks."""
