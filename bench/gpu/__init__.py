"""The checks that `make gpu-check` runs on a CUDA device."""
