"""Ray actors, and starting and stopping them."""
