"""The KV cache: what layers store, the page pool, and the prefix cache."""
