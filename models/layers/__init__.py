"""The layers that run on a rank."""
