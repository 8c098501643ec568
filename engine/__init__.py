"""One worker: its scheduler, and the rank that executes what it decides."""
