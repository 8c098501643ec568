"""Cache geometry and page allocation. Only storage.py imports torch."""
