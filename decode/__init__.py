"""The receiving side of a hand-over."""
