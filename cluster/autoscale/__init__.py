"""Scaling each role to its load."""
