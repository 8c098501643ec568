"""The CUDA back end, written in Triton."""
