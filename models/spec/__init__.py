"""Descriptions of models, and of each rank's share of one. Nothing here imports torch."""
