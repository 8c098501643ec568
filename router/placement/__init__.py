"""Chooses the workers for a request. It needs neither torch nor Ray."""
