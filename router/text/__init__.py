"""Tokenizers, chat templates, and parsers for reasoning and tool calls."""
