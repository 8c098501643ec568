"""The modules that run each kind of block on a rank, by calling ops."""
