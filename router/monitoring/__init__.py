"""What the router publishes about its workers: metrics and KV cache events."""
