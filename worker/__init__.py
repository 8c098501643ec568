"""One worker's process, put together from the engine and its role. It needs no Ray."""
