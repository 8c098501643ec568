"""The GPU memory that a rank leaves free. These allowances are estimates, not measurements."""

CONTEXT_BYTES = 512 << 20  # what a process takes of a GPU outside torch's allocator
HOST_FRACTION = 0.25  # left to the host, where it shares its memory with the GPU
_WORKING_BYTES = 1 << 30
_WORKING_FRACTION = 0.05


def working_margin(budget: float) -> float:
    """Return the bytes of a rank's budget for sampling, kernels and large steps' temporaries."""
    return _WORKING_BYTES + _WORKING_FRACTION * budget
