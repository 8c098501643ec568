"""The back end for CPUs, written in C and compiled on first use."""
