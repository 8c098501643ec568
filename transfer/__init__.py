"""Spans: how cache leaves one worker and enters another."""
