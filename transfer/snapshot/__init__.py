"""Saves a prefix cache to disk, and restores it in any layout."""
