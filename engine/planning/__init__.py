"""The search for a deployment that suits some GPUs, some traffic and its objectives."""
