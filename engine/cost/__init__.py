"""The cost model: how long a step takes and how much memory a rank needs, without torch."""
