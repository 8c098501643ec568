"""A simulator that replays a trace through the router's placement and the prefix cache."""
