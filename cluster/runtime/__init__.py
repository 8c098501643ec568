"""The connection to Ray, and the reservation of its nodes and GPUs."""
