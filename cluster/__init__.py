"""The parts that join routers and workers: the supervisor, its actors, launchers and `Engine`."""
