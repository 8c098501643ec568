"""The sending side of a hand-over."""
