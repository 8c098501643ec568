"""The span format, and the plans that reshard a span. It needs no torch and no network."""
