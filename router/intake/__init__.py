"""Validates and tokenises requests, and turns structured output into grammars."""
