"""KV transfer: moves spans of KV cache between workers, and between a worker and its disk."""
