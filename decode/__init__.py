"""The decode role: take requests from the router, import their spans, and generate tokens."""
