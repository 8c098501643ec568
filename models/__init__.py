"""The shared decoder, and the families that describe it."""
