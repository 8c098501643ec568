"""Descriptions of models and of their sharding. They need no torch."""
