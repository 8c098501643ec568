"""Decides what each step computes. It needs no torch."""
