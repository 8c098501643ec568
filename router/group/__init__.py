"""What the routers of one deployment tell each other, so that they act as one."""
