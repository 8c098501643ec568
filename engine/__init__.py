"""The engine that both roles share: a scheduler, and the ranks that execute its steps."""
