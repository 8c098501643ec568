"""Model descriptions, weight loading, and the decoder that runs every family."""
