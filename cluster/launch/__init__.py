"""Launchers that start Ray and a deployment on several hosts."""
