"""The parts that need Ray or start processes: the supervisor, its actors and the launchers."""
